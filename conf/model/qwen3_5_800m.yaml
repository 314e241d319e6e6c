# @package _global_
# The shape of Qwen3.5-0.8B's text model, for `plan` and `bench`.
model:
  family: llama
  dim: 1024
  hidden_dim: 3584
  n_layers: 24
  n_heads: 8
  n_kv_heads: 2
  head_dim: 256
  vocab_size: 248320
  max_position_embeddings: 262144
  tie_embeddings: true
  norm_eps: 1.0e-6
  qk_norm: true
  unit_offset_norms: true
  attention_output_gate: true
  rope_theta: 10000000
  partial_rotary_factor: 0.25
  delta_net: {n_heads: 16, n_key_heads: 16, key_dim: 128, value_dim: 128}
  layer_types: [
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
    linear_attention, linear_attention, linear_attention, full_attention,
  ]
