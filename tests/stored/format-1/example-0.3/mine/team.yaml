extends: ptpc_fp8
calibration: {dataset: calibration.jsonl, samples: 4}
evaluation: {text: evaluation.txt, samples: 4, seq_len: 32, tasks: [pick], max_gap: 0.9}
