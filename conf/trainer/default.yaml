max_steps: 500
save_every: 250
val_every: 250
log_every: 10
