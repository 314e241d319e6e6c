# @package _global_
# Teaches a small model to compress prose eightfold, on two cores. Add data.path=FOLDER.
defaults:
  - override /task: beacon

checkpoint: HuggingFaceTB/SmolLM2-135M
model:
  beacon:
    window: 128
    ratio: [8]
    sink_size: 1
data:
  seq_len: 512
  global_batch_size: 1
  val_max_tokens: 2048
optim:
  lr: 1.0e-3
  warmup_steps: 10
  final_lr_ratio: 0.02
trainer:
  max_steps: 240
  save_every: 120
  val_every: 60
