"""Runs a model through hyperquant's skeleton and algorithms with no rounding, and through transformers."""

import torch
import transformers
from unrounded import block_of, with_ends_loaded

from hyperquant.config.compose import request_from
from hyperquant.jobs.planner import judge
from hyperquant.quantize.quark_adapter.rounding import add_quantizers
from hyperquant.runtime.loading import model_class
from hyperquant.runtime.reader import read_block
from hyperquant.runtime.stream import Stream

CPU = torch.device("cpu")
# Two batches of two samples, longer than the tiny models' windows and chunks.
BATCHES = torch.randint(3, 320, (2, 2, 20), generator=torch.Generator().manual_seed(0)).tolist()


def verdict_on(folder, *words, recipe="ptpc_fp8", gpu="mi355x"):
    return judge(request_from([f"recipe={recipe}", f"gpu={gpu}", f"model={folder}", *words]))


def load_in_transformers(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = model_class(config).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def transformers_logits(folder):
    return load_in_transformers(folder)(torch.tensor(BATCHES).flatten(0, 1), use_cache=False).logits


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def streamed(folder, *algorithm_names):
    """The logits after these algorithms, block by block and with no rounding; and the names of the smoothed tensors."""
    plan, algorithms, skeleton = _start(folder, algorithm_names)
    stream = Stream(skeleton, BATCHES)
    changed = set()
    for index in range(len(plan.anatomy.blocks)):
        changed |= _run_block(plan, skeleton, stream, index, algorithms)
    return torch.cat(list(stream.logits())), changed


def rotated_whole(folder):
    """The model with all of its blocks and its vision tower, rotated and not rounded."""
    plan, [rotation], skeleton = _start(folder, ["rotation"])
    for index in range(len(plan.anatomy.blocks)):
        skeleton.load_block(index, rotation.transform_block(index, read_block(plan.source, plan.anatomy, index)))
    return skeleton.model


def _start(folder, algorithm_names):
    # AWQ only scales if error feedback is to follow, and that is not run here.
    planned = list(algorithm_names)
    if "awq" in planned:
        planned.append("gptq")
    verdict = verdict_on(folder, f"recipe.algorithm=[{','.join(planned)}]", "recipe.scheme=uint4_wo_32")
    assert verdict.mistakes == []
    plan = verdict.plan
    algorithms, skeleton, _ = with_ends_loaded(plan, algorithm_names)
    return plan, algorithms, skeleton


def _run_block(plan, skeleton, stream, index, algorithms):
    source = read_block(plan.source, plan.anatomy, index)
    values = {name: value.clone() for name, value in source.items()}
    for algorithm in algorithms:
        values = algorithm.transform_block(index, values)
    before = {name: value.clone() for name, value in values.items()}
    skeleton.load_block(index, values)
    block = block_of(plan, skeleton, index, stream)
    if set(plan.recipe.algorithm) - {"rotation", "balance"}:
        add_quantizers(skeleton, block.layers, any(algorithm.rounds_with_quark for algorithm in plan.algorithms))
    for algorithm in algorithms:
        algorithm.prepare(block)
        algorithm.apply(block)
    stream.advance(index)
    changed = set()
    for name, value in before.items():
        now = skeleton.value(name)
        if now is not None and not torch.equal(now, value):
            changed.add(name)
    skeleton.drop_block(index)
    return changed
