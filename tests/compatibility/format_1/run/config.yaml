model:
  family: yoco
  dim: 16
  n_layers: 2
  vocab_size: 320
  max_position_embeddings: 16
  tie_embeddings: true
  bos_token_id: 0
  eos_token_ids:
  - 2
  pad_token_id: 1
  backend: auto
  autotune: false
  dtype: auto
  compute_dtype: auto
  activation_checkpointing: false
  load_in_4_bit: false
  device_map: none
  hidden_dim: 16
  n_self_heads: 2
  n_attn_heads: 2
  n_attn_kv_heads: 2
  sliding_window: null
  rope_theta: 10000.0
  norm_eps: 1.0e-05
checkpoint: null
seed: 0
run_dir: run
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
  - text.txt
  val_path: null
  val_fraction: 0.02
  val_max_tokens: 65536
  text_field: null
  seq_len: 16
  global_batch_size: 2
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
  vocab_size: 320
  pad_to_multiple: 8
  parse_special: false
optim:
  lr: 0.02
  betas:
  - 0.9
  - 0.95
  eps: 0.0001
  weight_decay: 0.1
  clip_norm: 1.0
  schedule: cosine
  warmup_steps: 1
  decay_steps: null
  final_lr_ratio: 0.1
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
  accelerator: cpu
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
