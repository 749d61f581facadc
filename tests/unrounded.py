"""Runs an algorithm on a model and rounds nothing, so that what it must preserve can be compared exactly."""

from types import SimpleNamespace

import torch
from plans import plan_of

from hyperquant.quantize.algorithms import load_algorithm
from hyperquant.quantize.algorithms.base import Block
from hyperquant.quantize.pooled import observe_pooled
from hyperquant.runtime.reader import read_block, read_tensors
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.runtime.workers import ALONE

SAMPLE = [0, *range(260, 320)]
CPU = torch.device("cpu")


def with_ends_loaded(plan, algorithm_names):
    """Returns the algorithms, a skeleton that holds the ends as they have transformed them, and those ends."""
    algorithms = [load_algorithm(name)(plan, CPU) for name in algorithm_names]
    skeleton = Skeleton.of(plan, CPU)
    ends = read_tensors(plan.source, plan.anatomy.outside)
    for algorithm in algorithms:
        ends = algorithm.transform_outside(ends)
    skeleton.load_outside(ends)
    return algorithms, skeleton, ends


def block_of(plan, skeleton, index, stream):
    """Returns a loaded block in which the algorithms may change every quantized layer."""
    layers = [layer for layer in plan.anatomy.layers_in(index) if layer in plan.selection.schemes]
    assert layers
    block = Block(plan, skeleton, index, stream, layers)
    block.pooled = observe_pooled(plan, stream, index, ALONE)
    return block


@torch.no_grad()
def run_unrounded(source, *algorithm_names):
    """Returns the logits for SAMPLE, the weights by layer and the tensors outside the blocks, after the algorithms."""
    names = ",".join(algorithm_names)
    plan = plan_of(source, "recipe=ptpc_fp8", "recipe.kv_cache=null", f"recipe.algorithm=[{names}]")
    algorithms, skeleton, ends = with_ends_loaded(plan, algorithm_names)

    stream = Stream(skeleton, [[SAMPLE]])
    weights = {}
    for index in range(len(plan.anatomy.blocks)):
        values = read_block(plan.source, plan.anatomy, index)
        for algorithm in algorithms:
            values = algorithm.transform_block(index, values)
        skeleton.load_block(index, values)
        block = block_of(plan, skeleton, index, stream)
        for algorithm in algorithms:
            algorithm.prepare(block)
            algorithm.apply(block)
        for layer in block.layers:
            weights[layer] = skeleton.module(layer).weight
        stream.advance(index)
    return SimpleNamespace(logits=next(stream.logits()), weights=weights, ends=ends)
