# @package _global_
# The recall recipe, with one learned choice of 256 tokens for all cross layers.
defaults:
  - yoco_recall
  - _self_

model:
  indexer:
    top_k: 256
