# @package _global_
# For a tiny model and about ten megabytes of prose, on two cores. Add data.path=FOLDER, and any tiny model=.
data:
  seq_len: 256
  global_batch_size: 16
optim:
  lr: 4.0e-3
  warmup_steps: 100
  schedule: polynomial
  final_lr_ratio: 0.02
trainer:
  max_steps: 2000
  save_every: 500
  val_every: 500
  log_every: 50
