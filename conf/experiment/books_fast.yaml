# @package _global_
# A tiny YOCO that reaches the score of `books` sooner, with Muon and twice the vocabulary. Add data.path=FOLDER.
defaults:
  - books
  - _self_

tokenizer:
  vocab_size: 4096
model:
  sliding_window: 32
  cross_qk_norm: true
optim:
  name: muon
  lr: 8.0e-3
  warmup_steps: 20
  schedule: wsd
  decay_share: 0.8
  final_lr_ratio: 0
trainer:
  max_steps: 1100
