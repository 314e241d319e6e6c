lr: 5.0e-5
weight_decay: 0.0
schedule: polynomial
warmup_steps: 0
final_lr_ratio: 0.0
