# @package _global_
# A tiny YOCO that reaches the score of `books` sooner, with Muon and twice the vocabulary. Add data.path=FOLDER.
# Half the heads have half the scores to compute, which pays for the larger vocabulary together with a narrower MLP.
defaults:
  - books
  - _self_

tokenizer:
  vocab_size: 4096
model:
  hidden_dim: 256
  n_self_heads: 2
  n_attn_heads: 2
  n_attn_kv_heads: 2
  sliding_window: 32
  cross_qk_norm: true
optim:
  name: muon
  lr: 1.2e-2
  weight_decay: 0.07
  momentum: 0.9
  warmup_steps: 20
  schedule: wsd
  decay_share: 0.9
  final_lr_ratio: 0
trainer:
  max_steps: 1100
  save_every: 550
  val_every: 550
