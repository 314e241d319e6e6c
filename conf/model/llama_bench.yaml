# @package _global_
# A dense decoder in the shape of yoco_bench.
defaults:
  - override /tokenizer: gpt2

model:
  family: llama
  dim: 256
  hidden_dim: 768
  n_layers: 8
  n_heads: 4
  n_kv_heads: 2
  vocab_size: 50264

data:
  seq_len: 2048
  micro_batch_size: 1
