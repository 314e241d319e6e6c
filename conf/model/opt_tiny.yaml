# @package _global_
defaults:
  - override /optim: tiny

model:
  family: gpt
  variant: opt
  dim: 128
  n_heads: 4
  n_layers: 4
  attention_dropout: 0.0
