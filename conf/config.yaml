# Later groups win: a task or a model may bring its recipe, and an experiment may change anything.
# A setting that no preset names has the default of its schema, in longctx/config/schema.py or the family's config.py.
defaults:
  - _self_
  - data: python
  - tokenizer: sentencepiece
  - optim: adamw
  - strategy: single
  - trainer: default
  - logger: none
  - task: pretrain
  - model: yoco_tiny
  - experiment: null

seed: 0
run_dir: null
checkpoint: null
