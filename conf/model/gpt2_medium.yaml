# @package _global_
defaults:
  - override /tokenizer: gpt2

model:
  family: gpt
  dim: 1024
  n_heads: 16
  n_layers: 24

data:
  seq_len: 1024
  micro_batch_size: 1
