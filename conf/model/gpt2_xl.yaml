# @package _global_
defaults:
  - override /tokenizer: gpt2

model:
  family: gpt
  dim: 1600
  n_heads: 25
  n_layers: 48

data:
  seq_len: 1024
  micro_batch_size: 1
