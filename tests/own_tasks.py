"""A folder of small lm-eval tasks on local data, of each kind that lm-eval has."""

import json

import tiny
import yaml


def write_tasks(folder):
    folder.mkdir(exist_ok=True)
    with (folder / "rows.jsonl").open("w") as file:
        for number, sentence in enumerate(tiny.sentences(60, seed=5, shortest=4, longest=9)):
            *start, last = sentence.rstrip(".").split()
            choices = [last, *(word for word in tiny.WORDS if word != last)][:2]
            row = {"start": " ".join(start), "last": last, "choices": choices[:: (-1) ** number], "text": sentence}
            print(json.dumps(row | {"label": row["choices"].index(last)}), file=file)
    files = dict.fromkeys(("train", "test"), str(folder / "rows.jsonl"))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files},
        "test_split": "test",
        "training_split": "train",
    }
    choice = {
        "output_type": "multiple_choice",
        "doc_to_text": "{{start}}",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    tasks = {
        "pick": choice,
        "pick_again": choice | {"metric_list": [{"metric": "acc"}, {"metric": "f1"}], "doc_to_text": "the {{start}}"},
        "write": {
            "output_type": "generate_until",
            "doc_to_text": "{{start}}",
            "doc_to_target": "e",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
            "filter_list": [
                {"name": name, "filter": [{"function": "regex", "regex_pattern": pattern}, {"function": "take_first"}]}
                for name, pattern in (("vowel", "([aeiou])"), ("letter", "([a-z])"))
            ],
            "metric_list": [{"metric": "exact_match"}],
        },
        "read": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "{{text}}",
            "metric_list": [{"metric": "byte_perplexity"}, {"metric": "bits_per_byte"}],
        },
        "doubled": choice | {"doc_to_text": "<s><s>{{start}}"},
        "no_data": choice | {"dataset_kwargs": {"data_files": {"test": str(folder / "missing.jsonl")}}},
    }
    tasks["small_ifeval"] = tasks["write"]
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **data, **task}))
    group = {
        "group": "picks",
        "task": ["pick", "pick_again"],
        "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}],
    }
    (folder / "picks.yaml").write_text(yaml.safe_dump(group))
    return folder
