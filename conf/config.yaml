# Later groups win: a model may bring its tokenizer and recipe, and an experiment may change anything.
# A setting that no preset names has the default of its schema, in longctx/config/schema.py or the family's config.py.
defaults:
  - _self_
  - task: pretrain
  - data: python
  - tokenizer: sentencepiece
  - optim: adamw
  - strategy: single
  - trainer: default
  - logger: none
  - model: yoco_tiny
  - experiment: null

seed: 0
run_dir: null
checkpoint: null
