# @package _global_
defaults:
  - override /tokenizer: gpt2

model:
  family: gpt
  variant: opt
  dim: 1024
  n_heads: 16
  n_layers: 24
  embed_dim: 512
  norm_first: false
  attention_dropout: 0.0

data:
  seq_len: 2048
  micro_batch_size: 1
