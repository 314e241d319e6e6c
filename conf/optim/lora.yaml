lr: 3.0e-4
weight_decay: 0.0
schedule: cosine
warmup_steps: 10
