# @package _global_
# A small OPT. Training makes the dense model, and then its routers.
defaults:
  - override /optim: tiny

model:
  family: gpt
  variant: opt
  dim: 128
  n_heads: 8
  n_layers: 4
  dropout: 0.0
  attention_dropout: 0.0
  sparse:
    attn_recipe: farthest
