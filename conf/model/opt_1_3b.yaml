# @package _global_
defaults:
  - override /tokenizer: gpt2

model:
  family: gpt
  variant: opt
  dim: 2048
  n_heads: 32
  n_layers: 24
  attention_dropout: 0.0

data:
  seq_len: 2048
  micro_batch_size: 1
