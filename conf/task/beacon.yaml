# @package _global_
# Beacons for the Llama-style model that checkpoint= names.
defaults:
  - override /optim: beacon

task:
  name: beacon

data:
  seq_len: 4096
  micro_batch_size: 1
