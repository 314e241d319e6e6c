# @package _global_
# About the size of yoco_tiny.
defaults:
  - override /optim: tiny

model:
  family: gpt
  dim: 144
  n_heads: 4
  n_layers: 4
