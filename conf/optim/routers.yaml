lr: 3.0e-3
weight_decay: 0.01
schedule: cosine
warmup_steps: 10
final_lr_ratio: 0.02
