# @package _global_
# A LoRA adapter on the frozen model that checkpoint= names.
defaults:
  - override /optim: lora

task:
  name: lora
