# @package _global_
# The authors' model, with their tokenizer and recipe. It is planned to fit one 80 GB GPU.
defaults:
  - override /tokenizer: cl100k
  - override /optim: yoco

model:
  family: yoco
  dim: 3072
  hidden_dim: 8192
  n_layers: 26
  n_self_heads: 24
  n_attn_heads: 24
  n_attn_kv_heads: 8
  vocab_size: 100288
  activation_checkpointing: true

data:
  seq_len: 2048
  micro_batch_size: 1

trainer:
  precision: bf16
