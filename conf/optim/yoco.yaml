# The YOCO authors' example recipe.
lr: 1.5e-4
betas: [0.9, 0.95]
eps: 1.0e-6
weight_decay: 0.05
clip_norm: 2.0
schedule: polynomial
warmup_steps: 50
final_lr_ratio: 0.0
