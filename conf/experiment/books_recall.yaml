# @package _global_
# A tiny YOCO on prose, with recall samples among the text: a language model that also finds needles.
# Add data.path=FOLDER. The first stage has recall samples alone, since beside text their few targets weigh little.
# Without the last stage's long samples, recall far beyond the trained length fades as the text is learned.
defaults:
  - override /optim: muon

tokenizer:
  vocab_size: 4096
model:
  tie_embeddings: true
  sliding_window: 32
  cross_rope: false
  cross_qk_norm: true
  scalable_softmax: true
data:
  retrieval:
    kind: recall
    needles: 32
optim:
  warmup_steps: 10
  decay_share: 1.0
stages:
  - {share: 40, seq_len: 80, global_batch_size: 8, retrieval_share: 1, lr: 3.0e-3, final_lr_ratio: 1}
  - {share: 130, seq_len: 256, global_batch_size: 8, retrieval_share: 0.1, lr: 5.0e-3, final_lr_ratio: 0.7}
  - {share: 33, seq_len: 1024, global_batch_size: 3, retrieval_share: 0.2, lr: 3.5e-3, final_lr_ratio: 0.3}
  - {share: 12, seq_len: 4096, global_batch_size: 2, retrieval_share: 0.5, lr: 1.0e-3}
trainer:
  max_steps: 2150
  save_every: 500
  val_every: 1000
  log_every: 50
