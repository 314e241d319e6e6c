lr: 3.0e-4
schedule: cosine
warmup_steps: 50
