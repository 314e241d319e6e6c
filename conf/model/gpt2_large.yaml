# @package _global_
defaults:
  - override /tokenizer: gpt2

model:
  family: gpt
  dim: 1280
  n_heads: 20
  n_layers: 36

data:
  seq_len: 1024
  micro_batch_size: 1
