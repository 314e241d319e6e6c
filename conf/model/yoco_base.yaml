# @package _global_
defaults:
  - override /tokenizer: gpt2

model:
  family: yoco
  dim: 1024
  hidden_dim: 3072
  n_layers: 24
  n_self_heads: 4
  n_attn_heads: 8
  n_attn_kv_heads: 8

data:
  seq_len: 2048
  micro_batch_size: 1
