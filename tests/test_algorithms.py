import shutil

import pytest
import torch
from helpers import bytes_in, config_of, edit_tensors, tensors_in
from plain_quark import reload_with_quark

from hyperquant import RequestError
from hyperquant.config import words as known
from hyperquant.planning.algorithms import ERROR_FEEDBACK, SMOOTHING

ALGORITHMS = ["[clip,gptq]" if name == "clip" else name for name in known.ALGORITHMS]
FOUR_BIT = ("recipe.scheme=int4_wo_32", "recipe.kv_cache=null")
EIGHT_BIT = ("recipe.scheme=ptpc_int8", "recipe.kv_cache=null")


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "mixtral", "granitemoehybrid"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_changes_the_weights_but_not_what_the_model_computes(algorithm, model_type, quantized, model):
    before = bytes_in(model(model_type))
    plain, result = (
        quantized(model_type, *EIGHT_BIT),
        quantized(model_type, *EIGHT_BIT, f"recipe.algorithm={algorithm}"),
    )
    assert bytes_in(result.model_path) != bytes_in(plain.model_path)
    assert tensors_in(result.model_path).keys() >= tensors_in(plain.model_path).keys()
    assert result.fidelity.kl < (0.02 if algorithm == "qronos" else 0.005)
    assert bytes_in(model(model_type)) == before


@pytest.mark.parametrize("algorithm", ["gptq", "gptaq", "qronos", "awq"])
def test_an_algorithm_lowers_the_error_on_the_text_it_saw(algorithm, quantized, text):
    seen = "recipe.evaluation.text=" + text[0].partition("=")[2]
    plain = quantized("llama", *FOUR_BIT, seen)
    result = quantized("llama", *FOUR_BIT, seen, f"recipe.algorithm={algorithm}")
    assert result.fidelity.kl < 0.9 * plain.fidelity.kl
    assert result.size == plain.size
    assert any("also calibrated on" in warning for warning in result.warnings)
    assert reload_with_quark(result.model_path)(torch.tensor([[0, 5, 9]])).logits.isfinite().all()


@pytest.mark.parametrize("scheme", ["fp8", "int8", "mxfp4", "mxfp4_fp8", "uint4_wo_64"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_algorithms_work_with_each_kind_of_scheme(algorithm, scheme, quantized):
    plain = quantized("llama", f"recipe.scheme={scheme}")
    result = quantized("llama", f"recipe.scheme={scheme}", f"recipe.algorithm={algorithm}")
    assert result.fidelity.kl < 2 * plain.fidelity.kl


@pytest.mark.parametrize("scheme", ["amdfp4", "mxfp6_e3m2", "int4_wa_64", "uint4_wo_per_channel"])
@pytest.mark.parametrize("algorithm", ["gptq", "awq", "autosmoothquant"])
def test_algorithms_work_with_the_rarer_schemes(algorithm, scheme, quantized):
    words = [f"recipe.scheme={scheme}", "engine=transformers"]
    result = quantized("llama", *words, f"recipe.algorithm={algorithm}")
    assert result.fidelity.kl < 2 * quantized("llama", *words).fidelity.kl


@pytest.mark.parametrize("algorithm", ["rotation", "smoothquant", "balance"])
def test_two_stage_schemes_take_the_algorithms_that_do_not_round(algorithm, quantized):
    assert quantized("llama", "recipe.scheme=nvfp4", f"recipe.algorithm={algorithm}").fidelity.kl < 0.2


@pytest.mark.parametrize("model_type", ["phi3", "gemma2", "qwen3_moe"])
@pytest.mark.parametrize("algorithm", ["smoothquant", "balance"])
def test_smoothing_other_families(algorithm, model_type, quantized):
    assert quantized(model_type, *EIGHT_BIT, f"recipe.algorithm={algorithm}").fidelity.kl < 0.005


def test_algorithms_chain(quantized):
    result = quantized("llama", *FOUR_BIT, "recipe.algorithm=[QuaRot,awq,gptq]")
    config = config_of(result.model_path)
    assert [entry["name"] for entry in config["quantization_config"]["algo_config"]] == [
        "rotation",
        "awq",
        "gptq",
    ]
    assert config["tie_word_embeddings"] is False
    assert result.fidelity.kl < quantized("llama", *FOUR_BIT).fidelity.kl
    assert reload_with_quark(result.model_path)(torch.tensor([[0, 5, 9]])).logits.isfinite().all()


@pytest.mark.parametrize("feedback", ERROR_FEEDBACK)
@pytest.mark.parametrize("smoothing", SMOOTHING)
def test_smoothing_leaves_error_feedback_its_gain(smoothing, feedback, quantized):
    alone, chained = (
        quantized("llama", *FOUR_BIT, f"recipe.algorithm=[{names}]") for names in (feedback, f"{smoothing},{feedback}")
    )
    assert chained.fidelity.kl < 1.5 * alone.fidelity.kl


def test_rotation_of_a_width_that_has_no_hadamard_matrix(quantized, model):
    source = model("llama", hidden_size=8 * 43, num_attention_heads=4, head_dim=32)
    assert quantized(source, *EIGHT_BIT, "recipe.algorithm=rotation").fidelity.kl < 0.01


def test_error_feedback_reaches_experts(quantized):
    name = "model.layers.1.block_sparse_moe.experts.2.down_proj.weight"
    plain, result = (quantized("granitemoe", *FOUR_BIT, f"recipe.algorithm={a}") for a in ("null", "gptq"))
    assert not torch.equal(tensors_in(plain.model_path)[name], tensors_in(result.model_path)[name])


@pytest.mark.parametrize("excluded", ["*self_attn", "*down_proj", "*mlp"])
@pytest.mark.parametrize("algorithm", ["awq", "autosmoothquant"])
def test_smoothing_leaves_excluded_layers_as_they_are(algorithm, excluded, quantized, model):
    result = quantized("llama", *FOUR_BIT, f"recipe.algorithm={algorithm}", f"recipe.exclude_layers=[{excluded}]")
    source = tensors_in(model("llama"))
    kept = {n: t for n, t in tensors_in(result.model_path).items() if f"{excluded[1:]}." in n}
    assert kept
    assert all(torch.equal(tensor, source[name]) for name, tensor in kept.items())


def test_the_fast_clip_search_finds_quarks_limits():
    from quark.torch.algorithm.awq.awq import AwqProcessor
    from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear

    from hyperquant.quantize.quark_adapter.processors import Awq
    from hyperquant.quantize.quark_adapter.specs import layer_config

    torch.manual_seed(0)
    linear = QuantLinear.from_float(torch.nn.Linear(96, 64), layer_config("uint4_wo_32")).requires_grad_(False)
    inputs = torch.randn(2, 100, 96) * torch.rand(96)
    processor = Awq.__new__(Awq)
    processor.using_accelerate, processor.device = False, torch.device("cpu")
    theirs = AwqProcessor._compute_best_clip(processor, linear, inputs)
    assert torch.equal(processor._compute_best_clip(linear, inputs), theirs)


@pytest.mark.parametrize(
    ("model_type", "words", "reason"),
    [
        ("olmo2", ["recipe.algorithm=awq"], "awq has no config for the model type olmo2"),
        ("gemma2", ["recipe.algorithm=rotation"], "rotation has no config"),
        ("llama", ["recipe.algorithm=clip"], r"Write \[clip, gptq"),
        ("llama", ["recipe.algorithm=[gptq,awq]"], "would undo another"),
        ("llama", ["recipe.algorithm=gptq", "recipe.scheme=nvfp4"], "two stages"),
        ("llama", ["recipe.algorithm=gptaq", "recipe.scheme=mxfp6_e2m3"], "cannot round to mxfp6"),
    ],
)
def test_an_algorithm_that_cannot_work_is_refused(model_type, words, reason, quantized):
    with pytest.raises(RequestError, match=reason):
        quantized(model_type, *words)


@pytest.mark.parametrize("scheme", ["uint4_wo_32", "int4_wo_per_channel", "mxfp4", "fp8"])
def test_our_gptq_gives_quarks_weights(scheme):
    from quark.torch.algorithm.gptq.gptq import GPTQ
    from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear

    from hyperquant.config import catalog
    from hyperquant.quantize.algorithms.gptq import DAMPING, apply_gptq
    from hyperquant.quantize.quark_adapter.specs import layer_config

    def layer():
        torch.manual_seed(0)
        return QuantLinear.from_float(torch.nn.Linear(160, 48), layer_config(scheme)).requires_grad_(False)

    ours, theirs, original = layer(), layer(), layer().weight
    inputs = torch.randn(1, 400, 160) @ torch.randn(160, 160) * torch.rand(160)
    quarks = GPTQ(theirs)
    quarks.add_batch_quantized(inputs, None, "")
    quarks.quantize(128, DAMPING, theirs.weight_quantizer.group_size, True, True, False, {})
    apply_gptq({ours: catalog.schemes()[scheme]}, {ours: inputs[0].T @ inputs[0]}, clip=False)

    def error(solved):
        return float((inputs @ (solved.weight - original).T).norm())

    assert error(ours) == pytest.approx(error(theirs), rel=0.02)
    # Quark rounds MXFP4's scales in another way for GPTQ than for every other use.
    assert scheme == "mxfp4" or torch.isclose(ours.weight, theirs.weight, atol=1e-6).float().mean() > 0.97


def quarks_layer(scheme, seed=0):
    from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear

    from hyperquant.quantize.quark_adapter.specs import layer_config

    torch.manual_seed(seed)
    linear = torch.nn.Linear(128, 48)
    torch.nn.init.normal_(linear.weight)
    return QuantLinear.from_float(linear, layer_config(scheme)).requires_grad_(False)


@pytest.mark.parametrize("scheme", ["uint4_wo_32", "int4_wo_64", "uint4_wo_per_channel", "mxfp4", "mxfp6_e2m3"])
def test_clip_lowers_the_error_and_leaves_weights_on_the_grid_that_is_exported(scheme):
    from hyperquant.config import catalog
    from hyperquant.quantize.algorithms.gptq import apply_gptq

    original = quarks_layer(scheme).weight
    inputs = torch.randn(400, 128) * torch.rand(128) ** 3
    errors = {}
    for clip in (False, True):
        layer = quarks_layer(scheme)
        apply_gptq({layer: catalog.schemes()[scheme]}, {layer: inputs.T @ inputs}, clip)
        errors[clip] = (inputs @ (layer.weight - original).T).norm()
        layer.weight_quantizer.disable_observer()
        torch.testing.assert_close(layer.get_quant_weight(layer.weight), layer.weight)
    assert errors[True] < errors[False]


def test_one_massive_token_does_not_drown_the_others():
    from hyperquant.quantize.moments import observe_moments

    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(16, 4), torch.randn(2, 200, 16)
    inputs[:, 0, 5] = 30_000
    powers = observe_moments([layer], lambda: layer(inputs), whole=False)[layer]
    assert 1.5 < powers[5] / powers.median() < 4


def test_balance_leaves_a_model_of_unknown_family_with_a_warning(quantized):
    result = quantized("olmo2", recipe="int4_gptq")
    assert any("balance" in warning for warning in result.warnings)
    assert result.layer_errors


def test_layers_solved_side_by_side_get_the_weights_that_they_get_alone():
    from hyperquant.config import catalog
    from hyperquant.quantize.algorithms.gptq import apply_gptq

    scheme = catalog.schemes()["uint4_wo_32"]
    together, alone = ([quarks_layer("uint4_wo_32", seed) for seed in range(3)] for _ in range(2))
    hessians = [(x := torch.randn(300, 128) * torch.rand(128)).T @ x for _ in together]
    apply_gptq(dict.fromkeys(together, scheme), dict(zip(together, hessians, strict=True)), clip=True)
    for layer, hessian, twin in zip(alone, hessians, together, strict=True):
        apply_gptq({layer: scheme}, {layer: hessian}, clip=True)
        assert torch.isclose(layer.weight, twin.weight).float().mean() > 0.99


@pytest.mark.parametrize("model_type", ["qwen3", "mixtral"])
def test_balance_undoes_channels_of_unequal_size(model_type, quantized, model, tmp_path):
    source = shutil.copytree(model(model_type), tmp_path / "source")

    def unbalance(tensors):
        factors = 2.0 ** (torch.arange(256) % 7)
        for name, weight in tensors.items():
            if name.endswith(("up_proj.weight", "w3.weight")):
                weight *= factors[: len(weight), None]
            elif name.endswith(("down_proj.weight", "w2.weight")):
                weight /= factors[: weight.shape[1]]

    edit_tensors(source, unbalance)
    only_mlps = (*FOUR_BIT, "recipe.exclude_layers=[*self_attn]")
    plain, balanced = (quantized(source, *only_mlps, f"recipe.algorithm={a}") for a in ("null", "balance"))
    assert balanced.fidelity.kl < 0.3 * plain.fidelity.kl


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"])
def test_our_experts_compute_what_quarks_do(model_type, model):
    import transformers
    from quark.torch.utils.llm.module_replacement.quark_experts import QuarkExperts

    from hyperquant.runtime.experts import split_fused_experts

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model(model_type))
    split_fused_experts(loaded)
    experts = next(module for module in loaded.modules() if isinstance(module, QuarkExperts))
    torch.manual_seed(0)
    # The second expert gets no token.
    chosen = torch.tensor([0, 2, 3])[torch.rand(40, 3).argsort()[:, :2]]
    call = torch.randn(40, 128).bfloat16(), chosen, torch.rand(40, 2).bfloat16()
    assert torch.equal(experts(*call), QuarkExperts.forward(experts, *call))
