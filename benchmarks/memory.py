"""The memory that `plan` predicts beside the real peak of whole jobs, on seeded MoE models of DeepSeek's build.

    python benchmarks/memory.py TOKENIZER_FOLDER CALIBRATION.txt HELD_OUT.txt

It exits with 1 if an estimate is below the peak, or more than 30% above it.
"""

import argparse
import json
import math
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from frontier import AS_RELEASED, write_model

HYPERQUANT = [sys.executable, "-m", "hyperquant"]
SMALL = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 256,
    "kv_lora_rank": 128,
}
MODELS = {
    "blocks of 0.2 GB": SMALL,
    "blocks of 0.8 GB": SMALL | {"hidden_size": 2048, "n_routed_experts": 128, "first_k_dense_replace": 0},
    "blocks of 0.6 GB, from FP8": SMALL | AS_RELEASED | {"n_routed_experts": 192, "first_k_dense_replace": 0},
    "a wide vocabulary": SMALL | {"vocab_size": 151936, "n_routed_experts": 8},
}
JOBS = [
    ("blocks of 0.2 GB", "fp8"),
    ("blocks of 0.8 GB", "fp8"),
    ("blocks of 0.6 GB, from FP8", "fp8"),
    ("blocks of 0.2 GB", "int4_gptq"),
    ("blocks of 0.8 GB", "mxfp4_moe recipe.evaluation.text=null"),
    ("a wide vocabulary", "int4_tuned recipe.calibration.samples=2 recipe.calibration.seq_len=4096"),
]


def write_seeded(folder, changes, tokenizer):
    import torch

    # Drawing every number would take longer than the jobs, so matrices are cut from one pool.
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(1 << 23, generator=generator)

    def fill(name, dtype, shape):
        count = math.prod(shape)
        start = int(torch.randint(len(pool) // 2, (), generator=generator))
        if name.endswith("norm.weight"):
            values = torch.ones(count).bfloat16()
        elif name.endswith("scale_inv"):
            values = torch.full([count], 0.02)
        elif dtype == "F32":
            values = torch.zeros(count)
        elif dtype == "F8_E4M3":
            values = pool[start : start + count].to(torch.float8_e4m3fn)
        else:
            piece = (0.02 * pool[start : start + count]).bfloat16()
            values = piece.repeat(math.ceil(count / len(piece)))[:count]
        return values.view(torch.uint8).numpy()

    write_model(folder, fill, **changes)
    for file in tokenizer.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)


def peak_bytes(words, scratch):
    """Runs the job with a cold cache."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        environment = os.environ | {"HYPERQUANT_CACHE": f"{folder}/cache"}
        process = subprocess.Popen(
            [*HYPERQUANT, *words, f"output_dir={folder}/out"], env=environment, stdout=sys.stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The job failed.")
    return usage.ru_maxrss * 1024


def estimated_bytes(words):
    plan = subprocess.run([*HYPERQUANT, "plan", *words, "--json"], capture_output=True, check=True)
    return json.loads(plan.stdout)["this_machine"]["memory_bytes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("tokenizer", "calibration", "held_out"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    common = [
        "gpu=mi355x",
        "recipe.device=cpu",
        f"recipe.calibration.dataset={arguments.calibration}",
        "recipe.calibration.samples=16",
        "recipe.calibration.seq_len=128",
        f"recipe.evaluation.text={arguments.held_out}",
        "recipe.evaluation.samples=4",
    ]
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        for title, job in JOBS:
            recipe, *more = job.split()
            folder = Path(scratch, str(list(MODELS).index(title)))
            if not folder.exists():
                # A child's peak starts at its parent's size, so this process must stay small.
                writer = multiprocessing.Process(target=write_seeded, args=(folder, MODELS[title], arguments.tokenizer))
                writer.start()
                writer.join()
            words = [f"recipe={recipe}", f"model={folder}", *common, *more]
            estimate, peak = estimated_bytes(words), peak_bytes(words, scratch)
            ratios.append(estimate / peak)
            figures = f"estimate {estimate / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, ratio {estimate / peak:.2f}"
            print(f"{recipe:12}{title:30}{figures}", flush=True)
    return int(min(ratios) < 1 or max(ratios) > 1.3)


if __name__ == "__main__":
    sys.exit(main())
