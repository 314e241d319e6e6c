# A task for `longctx eval harness`. Its path is relative to the repository's root.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: docs/examples/capitals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: cities
doc_to_target: 0
metric_list:
  - metric: acc
