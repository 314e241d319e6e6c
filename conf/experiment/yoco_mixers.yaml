# @package _global_
# For comparing self-decoders at equal time, on prose with recall samples among it. Add data.path=FOLDER, and sweep
# model.self_mixer or model.self_loops. The clock ends each run, so the last stage is open and its rate is constant.
defaults:
  - books_recall
  - _self_

tokenizer:
  vocab_size: 1024
model:
  dim: 96
  hidden_dim: 192
  n_self_heads: 3
  n_attn_heads: 3
  n_attn_kv_heads: 3
  sliding_window: null
data:
  val_max_tokens: 4096
optim:
  final_lr_ratio: 1
stages:
  - {share: 400, seq_len: 96, global_batch_size: 8, retrieval_share: 1, lr: 3.0e-3}
  - {share: 99600, seq_len: 256, global_batch_size: 6, retrieval_share: 0.33, lr: 3.0e-3}
trainer:
  max_steps: 100000
  max_minutes: 1
  save_every: 100000
  val_every: 100000
