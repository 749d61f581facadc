# hyperquant recipe=fp8 gpu=mi300x model=ID task_dir=THIS_FOLDER recipe.evaluation.tasks=tickets
# An lm-eval task: which topic is a shop's support ticket about? The tickets and their topics are model-written.
task: tickets
dataset_path: json
dataset_kwargs:
  data_files:
    test: tickets.jsonl  # It is found beside this file.
test_split: test

# The model is right if it finds the row's topic likelier, after the prompt, than the other choices.
output_type: multiple_choice
doc_to_text: "A customer writes: {{ticket}}\nThe customer needs help with the"
doc_to_choice: [payment, delivery, login, refund]
doc_to_target: "{{['payment', 'delivery', 'login', 'refund'].index(topic)}}"
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
