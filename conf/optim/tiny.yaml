# Models of a few million parameters take ten times the usual rate.
lr: 3.0e-3
schedule: cosine
warmup_steps: 50
