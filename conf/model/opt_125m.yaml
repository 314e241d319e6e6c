# @package _global_
defaults:
  - override /tokenizer: gpt2

model:
  family: gpt
  variant: opt
  dim: 768
  n_heads: 12
  n_layers: 12
  attention_dropout: 0.0

data:
  seq_len: 2048
  micro_batch_size: 1
