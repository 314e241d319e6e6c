# @package _global_
# All weights of the model that checkpoint= names.
defaults:
  - override /optim: finetune

task:
  name: finetune
