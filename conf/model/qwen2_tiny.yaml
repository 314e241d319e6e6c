# @package _global_
defaults:
  - override /optim: tiny

model:
  family: llama
  dim: 128
  hidden_dim: 384
  n_layers: 4
  n_heads: 4
  n_kv_heads: 2
  qkv_bias: true
  tie_embeddings: true
