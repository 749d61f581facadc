"""The checks of every family that take too long for `make test`."""

from pathlib import Path

import pytest
import torch
import transformers
from family_runs import BATCHES, CPU, assert_same_logits, streamed, transformers_logits, verdict_on
from helpers import tensors_in, text_of
from plans import exporter_of
from tiny_families import FAMILIES, VARIANTS, save_family

import hyperquant
from hyperquant.analysis.sensitivity import measure_costs
from hyperquant.config import recipes
from hyperquant.core.conf import read_conf
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.folder import read_folder

pytestmark = pytest.mark.long
CASES = {name: (name, {}) for name in FAMILIES} | VARIANTS
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GENERAL_RECIPES = [name for name in recipes.available() if not recipes.load(name)[0].get("model")]

# Each recipe with the largest KL divergence that it may give.
MAIN_RECIPES = {"fp8": 0.1, "ptpc_fp8": 0.1, "int4_gptq": 0.2, "mxfp4_gptq": 0.5, "mxfp4_tuned": 0.5}
OTHER_RECIPES = {"ptpc_int8": 0.1, "fp8_block": 0.1, "mxfp8": 0.1, "int4_awq": 0.2, "nf4": 0.2}
OTHER_RECIPES |= {"mxfp4": 0.5, "mxfp4_fp8": 0.5, "mxfp4_moe": 0.5, "mxfp4_moe_tuned": 0.5, "fp8_tuned": 0.1}
# Between them, these have every kind of attention, mixer, MLP and experts, and every way of storing them.
STRUCTURES = ["deepseek_v32", "deepseek_v4", "falcon_h1", "gemma4", "gemma4 with experts", "gpt_neox", "gpt_oss"]
STRUCTURES += ["granitemoehybrid", "jamba", "kimi_k25", "lfm2", "llama4", "nemotron_h with latent experts", "phi3"]
STRUCTURES += ["qwen3_5", "qwen3_next"]

GPUS = {"nvfp4_tuned": "b200"}
REFUSALS = {
    ("deepseek_v4", "fp8"): "input scales",
    ("deepseek_v4", "fp8_tuned"): "input scales",
    ("deepseek_v4", "mxfp4_fp8"): "input scales",
    ("gpt_oss", "int4_moe"): "cannot load the experts",
    ("granitemoehybrid", "mxfp4_moe_fp8"): "reads one scheme for all",
    ("llama4", "int4_moe"): "cannot load the experts",
    ("minimax_m3", "fp8"): "index_q_proj",
    ("minimax_m3", "fp8_tuned"): "index_q_proj",
    ("minimax_m3", "nvfp4_tuned"): "index_q_proj",
    ("gpt_oss", "int4_awq"): "cannot load the experts",
    ("gpt_oss", "int4_gptq"): "cannot load the experts",
    ("gpt_oss", "int4_tuned"): "cannot load the experts",
    ("gpt_oss", "nvfp4_tuned"): "cannot load the experts",
    ("llama4", "int4_tuned"): "cannot load the experts",
    ("llama4", "int4_awq"): "cannot load the experts",
    ("llama4", "int4_gptq"): "cannot load the experts",
    # Most of these tiny models' weights are in layers that are 64 wide.
    ("gemma4 with experts", "fp8_block"): "does not divide by 128",
    ("nemotron_h with latent experts", "fp8_block"): "does not divide by 128",
    ("qwen3_next", "gguf_q4_k_m"): "cannot load a model of the type",
    ("qwen3_next", "gguf_q8_0"): "cannot load a model of the type",
    ("qwen3_moe", "fp8_block"): "does not divide by 128",
}


def has_experts(source):
    return any(layer.expert for layer in anatomy_of(read_folder(source)).layers)


def is_emulated(case, recipe, source):
    """Whether the MI355X's kernel for these experts lacks the model's activation."""
    if recipe == "mxfp4_fp8":
        return has_experts(source) and case != "gpt_oss"
    return case == "gemma4 with experts" and recipes.load(recipe)[0].get("scheme") == "mxfp4"


def refusal_of(case, recipe, source):
    """Words from the reason for which the plan must refuse this recipe, or None if it must accept it."""
    if recipe in ("mxfp4_moe", "mxfp4_moe_tuned", "int4_moe") and not has_experts(source):
        return "no experts to quantize"
    if recipe == "nf4" and has_experts(source):
        return "bitsandbytes replaces only linear layers"
    return REFUSALS.get((case, recipe))


def saved(case, folder):
    name, changes = CASES[case]
    return save_family(folder / name, name, **changes)


@pytest.mark.parametrize("case", CASES)
def test_the_plan_accepts_every_general_recipe_or_says_why_it_would_not_load(case, tmp_path):
    source = saved(case, tmp_path)
    for recipe in GENERAL_RECIPES:
        reasons = text_of(verdict_on(source, recipe=recipe, gpu=GPUS.get(recipe, "mi355x")).reasons)
        expected = refusal_of(case, recipe, source)
        if expected:
            assert expected in reasons, recipe
        elif is_emulated(case, recipe, source):
            assert "is emulated" in reasons, recipe
        else:
            assert reasons == "", recipe


def assert_near_the_source(case, source, most_kl_of, quantized):
    for recipe, most_kl in most_kl_of.items():
        if not refusal_of(case, recipe, source):
            fidelity = quantized(source, recipe=recipe).fidelity
            assert 0 < fidelity.kl < most_kl, recipe
            assert (fidelity.sinks.tried, bool(fidelity.rerouted)) == (1, has_experts(source)), recipe


@pytest.mark.parametrize("case", CASES)
def test_the_main_recipes_give_a_verified_export_near_the_source(case, quantized, tmp_path):
    assert_near_the_source(case, saved(case, tmp_path), MAIN_RECIPES, quantized)


@pytest.mark.parametrize("case", STRUCTURES)
def test_the_other_recipes_give_a_verified_export_near_the_source(case, quantized, tmp_path):
    assert_near_the_source(case, saved(case, tmp_path), OTHER_RECIPES, quantized)


@pytest.mark.parametrize("case", CASES)
def test_a_search_can_estimate_the_cost_of_every_layer(case, tmp_path):
    plan = verdict_on(saved(case, tmp_path), recipe="auto").plan
    wanted = {layer: ["ptpc_fp8"] for layer in plan.anatomy.layers if layer.is_quantized_by_default}
    costs = measure_costs(plan, wanted, BATCHES[:1], CPU, tmp_path, lambda: None)
    for layer in plan.selection.schemes:
        # An indexer only picks tokens, so no gradient passes through it.
        assert layer.expert or layer.projection in ("index_q", "index_k") or costs[layer.name]["ptpc_fp8"] > 0, (
            layer.name
        )


@pytest.mark.parametrize("case", STRUCTURES)
def test_a_search_reaches_its_goal(case, quantized, tmp_path):
    result = quantized(saved(case, tmp_path), recipe="auto")
    assert 0 < result.fidelity.kl <= read_conf("search")["qualities"]["high"]


@pytest.mark.parametrize("case", CASES)
def test_quarks_smoothing_leaves_the_logits(case, tmp_path):
    name, changes = CASES[case]
    source = save_family(tmp_path / name, name, torch.float32, **changes)
    expected = transformers_logits(source)
    for algorithm in ("smoothquant", "autosmoothquant", "awq"):
        logits, smoothed = streamed(source, algorithm)
        assert_same_logits(logits, expected)
        assert smoothed


@pytest.mark.engines
def test_vllm_loads_the_kv_scales_of_a_fused_qkv(quantized, vllm):
    export = quantized("phi3").model_path
    answer = vllm("load", export)
    assert "error" not in answer, answer["error"][-3000:]
    for letter in "kv":
        written = tensors_in(export)[f"model.layers.1.self_attn.{letter}_proj.output_scale"]
        byte_sum = written.float().reshape(1).view(torch.uint8).sum()
        assert answer["byte_sums"][f"model.layers.1.self_attn.attn.{letter}_scale"] == byte_sum


def disc(colour):
    """A picture of a disc on white, as SmolVLM's processor gives it."""
    rows, columns = torch.meshgrid(torch.arange(512), torch.arange(512), indexing="ij")
    inside = (rows - 256) ** 2 + (columns - 256) ** 2 < 150**2
    pixels = torch.where(inside, torch.tensor(colour).view(3, 1, 1), 1.0)
    return (2 * pixels - 1)[None, None]


def answer(model, picture):
    image = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    prompt = f"<|im_start|>User:{image}What color is the circle?<end_of_utterance>\nAssistant:"
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM)
    tokens = tokenizer(prompt, return_tensors="pt")
    reply = model.float().generate(**tokens, pixel_values=picture, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(reply[0, tokens["input_ids"].shape[1] :], skip_special_tokens=True)


def test_a_rotated_smolvlm_answers_about_a_picture_as_its_source_does():
    words = ["recipe.algorithm=rotation", "recipe.evaluation.text=null"]
    result = hyperquant.run("ptpc_fp8", "mi355x", model=SMOLVLM, output_dir="run", overrides=words)
    export = exporter_of(result).whole_model(Path(result.model_path))
    source = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM)
    for word, colour in {"red": (1.0, 0.0, 0.0), "blue": (0.0, 0.0, 1.0)}.items():
        assert word in answer(source, disc(colour)).lower()
        assert word in answer(export, disc(colour)).lower()
