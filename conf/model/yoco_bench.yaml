# @package _global_
# The shape of `longctx bench`. Its vocabulary holds GPT-2's.
defaults:
  - override /tokenizer: gpt2

model:
  family: yoco
  dim: 256
  hidden_dim: 768
  n_layers: 8
  n_self_heads: 4
  n_attn_heads: 4
  n_attn_kv_heads: 2
  vocab_size: 50264

data:
  seq_len: 2048
  micro_batch_size: 1
