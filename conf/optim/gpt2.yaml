# The usual recipe for GPT-2 small, which is that of GPT-3 at its size.
lr: 6.0e-4
betas: [0.9, 0.95]
weight_decay: 0.1
clip_norm: 1.0
schedule: cosine
warmup_steps: 50
final_lr_ratio: 0.1
