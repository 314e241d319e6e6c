# @package _global_
# Teaches a small YOCO to recall one of many numbers from a million tokens back. Test it with `longctx eval needle`.
defaults:
  - override /tokenizer: bytes
  - override /optim: muon

model:
  dim: 96
  hidden_dim: 192
  n_self_heads: 3
  n_attn_heads: 3
  n_attn_kv_heads: 3
  tie_embeddings: true
  sliding_window: 32
  cross_rope: false
  cross_qk_norm: true
  scalable_softmax: true
data:
  val_max_tokens: 8192
  retrieval:
    kind: recall
    share: 1.0
    needles: 32
    lookalikes: 0.5
optim:
  warmup_steps: 10
  weight_decay: 0.01
  decay_share: 0.8
# Copying is learned in the short samples, which are nearly all needles. The long ones add distractors.
stages:
  - {share: 3, seq_len: 112, global_batch_size: 12, lr: 3.0e-3, final_lr_ratio: 1}
  - {share: 5, seq_len: 224, global_batch_size: 8, lr: 3.0e-3, final_lr_ratio: 1}
  - {share: 5, seq_len: 768, global_batch_size: 3, lr: 2.0e-3, final_lr_ratio: 1}
  - {share: 2, seq_len: 2048, global_batch_size: 1, lr: 1.0e-3}
trainer:
  max_steps: 1500
  save_every: 500
  val_every: 1500
  log_every: 50
