# A trained model forgets at the rate of pretraining.
lr: 2.0e-5
weight_decay: 0.0
schedule: cosine
warmup_steps: 10
