# @package _global_
# The shape of Gemma 4 E2B's text model, for `plan` and `bench`.
model:
  family: llama
  dim: 1536
  hidden_dim: 6144
  n_layers: 35
  n_heads: 8
  n_kv_heads: 1
  head_dim: 256
  full_head_dim: 512
  vocab_size: 262144
  max_position_embeddings: 131072
  tie_embeddings: true
  norm_eps: 1.0e-6
  activation: gelu_tanh
  qk_norm: true
  v_norm: true
  post_norms: true
  scale_embeddings: true
  layer_scalars: true
  attention_multiplier: 1
  logit_softcap: 30
  per_layer_input_dim: 256
  n_shared_kv_layers: 20
  double_wide_mlp: true
  rope_theta: 1000000
  window_rope_theta: 10000
  rope_proportion: 0.25
  sliding_window: 512
  layer_types: [
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
  ]
