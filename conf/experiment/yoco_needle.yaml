# @package _global_
# Teaches a small YOCO to retrieve a number from far back, on two cores. Test it with `longctx eval needle`.
# Copying is learned in the first stage, where the needle is most of the sample. Tied embeddings hasten that.
model:
  tie_embeddings: true
  rope_theta: 1.0e+6
data:
  seq_len: 80
  val_max_tokens: 8192
  retrieval:
    share: 1.0
optim:
  schedule: constant
  warmup_steps: 10
  weight_decay: 0.01
stages:
  - {share: 80, seq_len: 80, global_batch_size: 24, lr: 1.5e-3, warmup_steps: 30}
  - {share: 20, seq_len: 256, global_batch_size: 8, lr: 6.0e-4, rope_theta: 1.0e+8}
  - {share: 15, seq_len: 1024, global_batch_size: 4, lr: 3.0e-4, rope_theta: 1.0e+10}
  - {share: 15, seq_len: 4096, global_batch_size: 2, lr: 1.5e-4, rope_theta: 1.0e+11}
  - {share: 6, seq_len: 32768, global_batch_size: 1, lr: 7.0e-5, rope_theta: 1.0e+12}
trainer:
  max_steps: 1360
  save_every: 200
  val_every: 1360
  log_every: 20
