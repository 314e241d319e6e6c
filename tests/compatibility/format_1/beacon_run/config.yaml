model:
  family: llama
  dim: 16
  n_layers: 2
  vocab_size: 264
  max_position_embeddings: 512
  tie_embeddings: true
  bos_token_id: null
  eos_token_ids:
  - 2
  pad_token_id: null
  backend: auto
  autotune: false
  dtype: auto
  compute_dtype: auto
  activation_checkpointing: false
  load_in_4_bit: false
  device_map: none
  hidden_dim: 16
  n_heads: 2
  n_kv_heads: 1
  head_dim: null
  norm_eps: 1.0e-05
  qkv_bias: false
  out_bias: false
  mlp_bias: false
  sliding_window: null
  first_window_layer: 0
  hf_model_type: null
  rope_theta: 10000.0
  rope_method: null
  rope_factor: 1.0
  rope_original_length: null
  rope_beta_fast: 32.0
  rope_beta_slow: 1.0
  rope_truncate: true
  rope_attention_factor: null
  rope_low_freq_factor: 1.0
  rope_high_freq_factor: 4.0
  beacon:
    window: 8
    stride: null
    ratio:
    - 2
    - 4
    ratio_mix: step-random
    pos: interleave
    attn: full-coverage
    attend_prev: true
    param:
    - q
    - k
    - v
    embed_init: eos
    sink_size: 0
    parallel_window: 1
    seed: 0
    trained_ratios: []
    authors_yarn: false
checkpoint: $FOLDER/checkpoint
seed: 0
run_dir: beacon_run
task:
  name: beacon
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
  val_fraction: 0.2
  val_max_tokens: 65536
  text_field: null
  seq_len: 24
  global_batch_size: 2
  micro_batch_size: 1
  samples: auto
  min_length: 0
  chat_template: hf
  padding_side: right
  packing: true
  separate_documents: false
  retrieval:
    share: 0.0
    needles: 1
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
  path: null
  vocab_size: null
  pad_to_multiple: 8
  parse_special: false
optim:
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-05
  weight_decay: 0.0
  clip_norm: 1.0
  schedule: polynomial
  warmup_steps: 1
  decay_steps: null
  final_lr_ratio: 0.0
  power: 1.0
strategy:
  name: single
  tensor_parallel: null
  context_parallel: null
trainer:
  max_steps: 4
  stop_at: 2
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
  check_memory: true
  check_disk: true
logger:
  name: none
  args: {}
stages: []
