# @package _global_
# Routers for the frozen model that checkpoint= names.
defaults:
  - override /optim: routers

task:
  name: routers

data:
  val_max_tokens: 16384
