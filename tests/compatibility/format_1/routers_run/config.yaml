model:
  family: gpt
  dim: 16
  n_layers: 2
  vocab_size: 264
  max_position_embeddings: 64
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
  variant: opt
  n_heads: 2
  hidden_dim: 16
  embed_dim: null
  activation: null
  norm_eps: null
  norm_first: true
  residual_in_fp32: false
  dropout: 0.1
  attention_dropout: 0.1
  sparse:
    trained: false
    selection: global
    attn_router: true
    attn_topk: 0.5
    attn_recipe: farthest
    attn_rule: router
    skipped_head: null
    mlp_router: null
    mlp_low_rank_dim: null
    mlp_rule: topk
    mlp_topk: {}
    mlp_density: null
    mlp_act_th: 0.5
checkpoint: $FOLDER/shards
seed: 0
run_dir: routers_run
task:
  name: routers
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
  val_max_tokens: 16384
  text_field: null
  seq_len: 24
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
  vocab_size: null
  pad_to_multiple: 8
  parse_special: false
optim:
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-05
  weight_decay: 0.01
  clip_norm: 1.0
  schedule: cosine
  warmup_steps: 1
  decay_steps: null
  final_lr_ratio: 0.02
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
