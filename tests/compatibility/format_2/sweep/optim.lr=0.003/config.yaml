model:
  family: llama
  dim: 8
  n_layers: 1
  vocab_size: 264
  max_position_embeddings: 16
  tie_embeddings: false
  bos_token_id: 0
  eos_token_ids:
  - 2
  pad_token_id: 1
  backend: auto
  autotune: false
  dtype: auto
  compute_dtype: auto
  cache_dtype: auto
  activation_checkpointing: false
  quantization: none
  device_map: none
  hidden_dim: 8
  n_heads: 2
  n_kv_heads: 2
  head_dim: null
  norm_eps: 1.0e-05
  qkv_bias: false
  out_bias: false
  mlp_bias: false
  sliding_window: null
  first_window_layer: 0
  layer_types: null
  qk_norm: false
  query_pre_attn_scalar: null
  activation: silu
  post_norms: false
  unit_offset_norms: false
  scale_embeddings: false
  hf_model_type: null
  rope_theta: 10000.0
  window_rope_theta: null
  layers_without_rope: []
  partial_rotary_factor: 1.0
  rope_method: null
  rope_factor: 1.0
  rope_original_length: null
  rope_beta_fast: 32.0
  rope_beta_slow: 1.0
  rope_truncate: true
  rope_attention_factor: null
  rope_low_freq_factor: 1.0
  rope_high_freq_factor: 4.0
  rope_short_factor: null
  rope_long_factor: null
  beacon: null
  compression: null
checkpoint: null
seed: 0
run_dir: sweep/optim.lr=0.003
task:
  name: pretrain
  routers:
    target_recall: 0.995
    batch_sizes:
    - 1
    - 2
    - 4
    - 8
    - 16
    steps: null
  lora:
    rank: 32
    alpha: 16.0
    dropout: 0.0
    targets: null
    extra_params: []
  beacon:
    base: frozen
    eval_ratio: null
    eval_ratio_mix: null
    group_by_stride: null
    sort_by_stride: null
data:
  root: null
  path:
  - $FOLDER/text.txt
  val_path: null
  val_fraction: 0.02
  val_max_tokens: 65536
  text_field: null
  seq_len: 16
  global_batch_size: 8
  micro_batch_size: null
  samples: auto
  min_length: 0
  chat_template: hf
  padding_side: right
  packing: true
  separate_documents: false
  retrieval:
    share: 0.0
    needles: 1
    kind: needle
  cache_dir: null
eval:
  method: perplexity
  min_length: 0
  max_length: null
  max_samples: null
  batch_size: null
  log_path: null
  metrics:
  - rouge
  - f1
  max_new_tokens: null
  do_sample: null
  temperature: null
  top_p: null
tokenizer:
  path: bytes
  vocab_size: null
  pad_to_multiple: 8
  parse_special: false
optim:
  name: adamw
  lr: 0.003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip_norm: 1.0
  momentum: 0.95
  schedule: cosine
  warmup_steps: 1
  decay_steps: null
  final_lr_ratio: 0.1
  power: 1.0
  decay_share: 0.2
strategy:
  name: single
  tensor_parallel: null
  context_parallel: null
trainer:
  max_steps: 2
  stop_at: 1
  max_minutes: null
  save_every: 250
  keep_last: 3
  val_every: 250
  log_every: 10
  accelerator: auto
  devices: null
  num_nodes: 1
  precision: fp32
  compile: false
  timeout_minutes: 30.0
  check_memory: true
  check_disk: true
logger:
  name: none
  args: {}
callbacks: {}
stages: []
