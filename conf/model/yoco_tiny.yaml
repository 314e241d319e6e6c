# @package _global_
# Trains in minutes on a laptop.
defaults:
  - override /optim: tiny

model:
  family: yoco
  dim: 128
  hidden_dim: 384
  n_layers: 4
  n_self_heads: 4
  n_attn_heads: 4
  n_attn_kv_heads: 4
