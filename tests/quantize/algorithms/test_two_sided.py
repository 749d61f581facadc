"""Two-sided error feedback: its solver, its gradients, and the recipes that use it."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from helpers import dequantized, pairs, tensors_in
from plain_quark import reload_with_quark
from plans import export_logits, exporter_for, plan_of

from hyperquant.config import catalog
from hyperquant.planning.memory import most_rows_in_a_band
from hyperquant.quantize import shares
from hyperquant.quantize.algorithms import two_sided
from hyperquant.quantize.gradients import OutputGradients
from hyperquant.quantize.grids import Grid, candidate_grids, rounding_to
from hyperquant.quantize.two_sided_solver import STRIPS, Matrices, solve, tile_rounding
from hyperquant.runtime.backward import random_gradient
from hyperquant.runtime.reader import read_block, read_tensors

BATCHES = torch.randint(3, 320, (2, 3, 40), generator=torch.Generator().manual_seed(0)).tolist()


def factor(*shape):
    """Positive definite matrices with a few strong directions."""
    samples = torch.randn(*shape, shape[-1]) * torch.rand(shape[-1]) ** 4
    return samples @ samples.mT + 0.02 * torch.eye(shape[-1])


def matrices(count, rows, columns, bands=1):
    torch.manual_seed(0)
    band_rows = -(-rows // (bands * STRIPS)) * STRIPS
    scale = torch.full((count, rows, columns // 32), 0.5)
    inputs, outputs = factor(count, columns), factor(count, bands, band_rows)
    return Matrices(torch.randn(count, rows, columns), inputs, outputs, Grid(scale, torch.zeros_like(scale)))


def on_the_given_grid(problem):
    return solve(problem, lambda _, widest: widest, tile_rounding(rounding_to("int8")))[0]


def loss(problem, rounded):
    error = (rounded - problem.weights)[0]
    outputs = torch.block_diag(*problem.output_factor[0])[: len(error), : len(error)]
    return float((outputs @ error @ problem.input_factor[0] @ error.T).trace())


def test_the_solver_rounds_as_the_plain_rule_does_one_weight_at_a_time():
    """With one row in a strip, it is GPTQ on the Kronecker product itself."""
    problem = matrices(1, STRIPS, 64)
    problem.input_factor[0].diagonal().copy_(torch.linspace(60, 50, 64))
    problem.output_factor[0, 0].diagonal().copy_(10 * 1.5 ** torch.arange(STRIPS, 0, -1) ** 0.5)
    problem.weights.div_(problem.weights.norm(dim=2, keepdim=True) / 8)

    hessian = torch.kron(problem.output_factor[0, 0], problem.input_factor[0]).double()
    spread = torch.linalg.cholesky(hessian.inverse(), upper=True)
    expected = problem.weights.flatten().double()
    for index in range(len(expected)):
        error = expected[index] - (expected[index] / 0.5).round() * 0.5
        expected -= error * spread[index] / spread[index, index]
    torch.testing.assert_close(on_the_given_grid(problem).flatten(), expected.float())


@pytest.mark.parametrize(("rows", "bands"), [(64, 1), (100, 1), (100, 3)])
def test_each_side_lowers_the_loss(rows, bands):
    problem = matrices(1, rows, 96, bands)
    identity = torch.eye(problem.output_factor.shape[-1]).expand_as(problem.output_factor)
    nearest = loss(problem, (problem.weights / 0.5).round() * 0.5)
    one_side = loss(problem, on_the_given_grid(problem._replace(output_factor=identity)))
    assert loss(problem, on_the_given_grid(problem)) < 0.7 * one_side < 0.49 * nearest


def test_matrices_solved_side_by_side_get_the_weights_that_they_get_alone():
    problem = matrices(3, 40, 64, bands=2)
    for number, together in enumerate(on_the_given_grid(problem)):
        one = slice(number, number + 1)
        grid = Grid(problem.grid.scale[one], problem.grid.zero[one])
        alone = Matrices(problem.weights[one], problem.input_factor[one], problem.output_factor[one], grid)
        assert (on_the_given_grid(alone)[0] == together).float().mean() > 0.99


@pytest.mark.parametrize("name", ["uint4_wo_32", "int4_wo_32", "mxfp4", "nvfp4"])
def test_trying_several_grids_beats_each_one_alone(name):
    scheme = catalog.schemes()[name]
    problem = matrices(1, 256, 128)
    scale = torch.ones(1, 256, 128 // scheme.group_size)
    problem = problem._replace(grid=Grid(scale, scale))
    candidates = partial(candidate_grids, scheme, torch.bfloat16)

    def only(number, tiles, widest):
        grids = candidates(tiles, widest)
        return Grid(grids.scale[:, number, None], grids.zero[:, number, None])

    best = loss(problem, solve(problem, candidates, tile_rounding(rounding_to(scheme.weights)))[0])
    for number in (0, 1, -1):
        assert best < loss(
            problem, solve(problem, partial(only, number), tile_rounding(rounding_to(scheme.weights)))[0]
        )


def test_the_random_gradient_has_the_covariance_of_the_fisher_information():
    logits = torch.tensor([2.0, 1.0, 0.0, -1.0, 0.5])
    randomness = torch.Generator().manual_seed(0)
    gradients = torch.cat([random_gradient(logits.expand(4, -1), randomness) for _ in range(2000)])
    probabilities = logits.softmax(0)
    expected = probabilities.diag() - probabilities.outer(probabilities)
    torch.testing.assert_close(gradients.T @ gradients / len(gradients), expected, atol=0.01, rtol=0)


def measured_gradients(source, first_block=0, batches=BATCHES):
    """Returns them, and the blocks that were read for it, in order."""
    context = exporter_for(plan_of(source, "recipe=int4_tuned")).context
    plan = context.plan
    read = []

    def values_of_block(index):
        read.append(index)
        return read_block(plan.source, plan.anatomy, index)

    gradients = OutputGradients(plan, batches, context)
    gradients.measure(first_block, read_tensors(plan.source, plan.anatomy.outside), values_of_block)
    return [by_token(gradients.after_block(index)) for index in range(first_block, len(plan.anatomy.blocks))], read


def by_token(batches):
    return torch.cat([batch.flatten(0, 1) for batch in batches])


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "stress_on_first_tokens"), [("llama", 1), ("granitemoehybrid", 10)])
def test_going_back_block_by_block_gives_the_whole_models_gradients(model_type, stress_on_first_tokens, model):
    batches = [*BATCHES, [[300, 301, 302, 303]], [[300], [301]]]
    source = model(model_type, dtype=torch.float32)
    whole = transformers.AutoModelForCausalLM.from_pretrained(source)
    outputs = []
    for block in whole.model.layers:
        block.register_forward_hook(lambda _block, _args, output: outputs.append(output))
    randomness = torch.Generator().manual_seed(0)
    expected = []
    for batch in batches:
        outputs.clear()
        logits = whole(torch.tensor(batch), use_cache=False).logits
        loss = (logits * random_gradient(logits.detach(), randomness)).sum()
        log_size = sum(it[:, 0].norm(dim=-1).log().sum() for it in outputs[:-1]) / len(outputs)
        if stress_on_first_tokens > 1 and len(batch[0]) == 1:
            loss = 0 * loss
        if stress_on_first_tokens > 1:
            loss = loss + 5 * log_size
        expected.append(torch.autograd.grad(loss, outputs))
        expected[-1] = [torch.cat([stress_on_first_tokens * it[:, :1], it[:, 1:]], 1) for it in expected[-1]]

    for ours, theirs in zip(measured_gradients(source, batches=batches)[0], zip(*expected, strict=True), strict=True):
        assert (ours - by_token(theirs)).norm() < 1e-3 * ours.norm()


@pytest.mark.slow
def test_only_the_gradients_that_are_lost_or_damaged_are_measured_again(model):
    source = model("llama", num_hidden_layers=3)
    expected, read = measured_gradients(source)
    assert read == [0, 1, 2, 2, 1]
    assert measured_gradients(source)[1] == []

    damaged = Path(json.loads(Path("state.json").read_text())["stages"]["the gradient of block 0"]["notes"])
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert measured_gradients(source, first_block=2)[1] == []
    again, read = measured_gradients(source)
    assert read == [0, 1, 1]
    assert all(map(torch.equal, again, expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    pairs(
        ["uint4_wo_32", "int4_wo_64", "mxfp4", "nvfp4", "mxfp8", "ptpc_int8", "fp8"], [torch.bfloat16, torch.float16]
    ),
)
def test_the_export_holds_the_very_weights_that_were_chosen(name, dtype, model, monkeypatch, tmp_path):
    source = shutil.copytree(model("llama", dtype=dtype), tmp_path / "source")
    chosen = {}
    apply = two_sided.TwoSided.apply

    def apply_and_note(algorithm, block):
        apply(algorithm, block)
        for layer in block.layers:
            chosen[layer.name] = block.skeleton.module(layer).weight.float()

    monkeypatch.setattr(two_sided.TwoSided, "apply", apply_and_note)
    plan = plan_of(source, "recipe=int4_tuned", f"recipe.scheme={name}", "allow_emulated=true")
    exporter_for(plan).write(BATCHES, tmp_path / "export")
    tensors = tensors_in(tmp_path / "export")
    assert len(chosen) == 14
    for layer, weights in chosen.items():
        stored = {key.rpartition(".")[2]: value for key, value in tensors.items() if key.startswith(f"{layer}.")}
        decoded = dequantized(catalog.schemes()[name], stored)
        assert (decoded - weights).norm() < 0.004 * weights.norm(), layer


@pytest.mark.parametrize("recipe", ["int4_tuned", "mxfp4_tuned", "nvfp4_tuned"])
def test_quarks_importer_reloads_a_tuned_export_with_our_logits(recipe, quantized):
    result = quantized("llama", recipe=recipe)
    sample = BATCHES[0][0]
    theirs = reload_with_quark(result.model_path)(torch.tensor([sample])).logits[0]
    assert torch.equal(export_logits(result, sample), theirs)


@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_it_beats_gptq(model_type, quantized, tmp_path):
    """A factor needs many more tokens than it has columns, so the usual tiny text would not do."""
    (tmp_path / "more.txt").write_text(" ".join(tiny.sentences(128, seed=5)))
    words = [f"recipe.calibration.dataset={tmp_path}/more.txt", "recipe.calibration.samples=64"]
    words += ["recipe.calibration.seq_len=64", "recipe.evaluation.samples=8"]
    tuned = quantized(model_type, *words, recipe="int4_tuned")
    gptq = quantized(model_type, *words, recipe="int4_gptq")
    assert tuned.fidelity.kl < gptq.fidelity.kl
    assert tuned.size == gptq.size


def test_a_search_with_high_effort_uses_the_tuned_algorithms(quantized):
    goal = ["recipe.goal.effort=high", "recipe.goal.schemes=[mxfp4]", "recipe.goal.max_kl=1"]
    result = quantized("llama", *goal, recipe="auto")
    assert (
        tensors_in(result.model_path).keys() == tensors_in(quantized("llama", recipe="mxfp4_tuned").model_path).keys()
    )
    assert "two_sided" in Path(result.run_folder, "recipe.yaml").read_text()


def test_an_effort_and_a_list_of_ones_own_are_refused_together(plan, model):
    answer = plan("recipe=auto", "gpu=mi355x", f"model={model()}", "recipe.goal.effort=high", "recipe.algorithm=awq")
    assert (answer["code"], answer["reasons"][0]["where"]) == (2, "recipe.goal.effort")


def test_the_plan_counts_the_gradients(plan, model):
    words = ["gpu=mi355x", f"model={model()}", "recipe.calibration.samples=64"]
    tuned = plan("recipe=int4_tuned", *words)["this_machine"]
    gptq = plan("recipe=int4_gptq", *words)["this_machine"]
    assert (gptq["forward_passes"], gptq["backward_passes"]) == (2, 0)
    assert (tuned["forward_passes"], tuned["backward_passes"]) == (5, 3)
    balanced = plan("recipe=int4_tuned", "recipe.algorithm=[balance,two_sided]", *words)["this_machine"]
    assert (balanced["forward_passes"], balanced["backward_passes"]) == (5, 2)
    width = transformers.AutoConfig.from_pretrained(model()).hidden_size
    assert tuned["disk_bytes"] - gptq["disk_bytes"] == 3 * 64 * 256 * width * 2


@pytest.mark.slow
def test_experts_with_the_shape_of_a_dense_layer_get_the_weights_that_they_get_alone(model, monkeypatch, tmp_path):
    """As in Granite 3.1 1B, an expert's gate and up have the shape of attention's output, but other bands of rows."""
    width = most_rows_in_a_band(is_expert=False) + 128
    sizes = {"hidden_size": width, "intermediate_size": width // 2, "shared_intermediate_size": width // 2}
    source = model("granitemoeshared", num_hidden_layers=1, num_local_experts=2, **sizes)
    plan = plan_of(source, "recipe=fp8_tuned")
    exporter_for(plan).write(BATCHES, tmp_path / "together")
    monkeypatch.setattr(shares, "_WEIGHTS_IN_A_CPUS_CACHE", 1)
    (tmp_path / "again").mkdir()
    monkeypatch.chdir(tmp_path / "again")
    exporter_for(plan).write(BATCHES, tmp_path / "alone")

    together, alone = tensors_in(tmp_path / "together"), tensors_in(tmp_path / "alone")
    rounded = [name for name, tensor in together.items() if tensor.dtype == torch.float8_e4m3fn]
    assert {".experts." in name for name in rounded} == {False, True}
    for name in rounded:
        assert (together[name].float() == alone[name].float()).float().mean() > 0.9, name
