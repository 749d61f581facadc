dataset_kwargs:
  data_files:
    test: /srv/example/tasks/rows.jsonl
dataset_path: json
doc_to_choice: choices
doc_to_target: label
doc_to_text: '{{start}}'
metric_list:
- metric: acc
output_type: multiple_choice
task: pick
test_split: test
