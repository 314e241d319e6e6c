# @package _global_
defaults:
  - override /tokenizer: gpt2

model:
  family: gpt
  dim: 768
  n_heads: 12
  n_layers: 12

data:
  seq_len: 1024
  micro_batch_size: 1
