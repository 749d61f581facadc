"""`hyperquant import`, and the field's names for schemes and layers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES, preset_name_to_scheme
from helpers import config_of
from plans import plan_of

from hyperquant.config import catalog, overrides
from hyperquant.config.compose import request_from
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import RequestError
from hyperquant.jobs.planner import judge
from hyperquant.model.expansion.compressed_groups import Group, rounding_of
from hyperquant.quantize.quark_adapter import specs

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
BY_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
USUAL = {"targets": "Linear", "scheme": "FP8_DYNAMIC", "ignore": ["lm_head"]}


@pytest.fixture
def imported(cli):
    """imported(GPTQModifier={…}) runs the command on a recipe with those modifiers, and saves what it prints."""

    def run(file=None, **modifiers):
        if file is None:
            file = Path("theirs.yaml")
            file.write_text(
                yaml.safe_dump({"a_stage": {"some_modifiers": json.loads(json.dumps(modifiers))}}, sort_keys=False)
            )
        done = cli("import", file)
        Path("ours.yaml").write_text(done.out)
        done.keys, done.err = yaml.safe_load(done.out), " ".join(done.err.split())
        return done

    return run


def our_selection(source):
    verdict = judge(request_from(["recipe=./ours.yaml", "gpu=h100", f"model={source}"]))
    assert verdict.mistakes == []
    return {layer.name: scheme for layer, scheme in verdict.plan.selection.schemes.items()}


def their_selection(source, groups, ignore):
    """What compressed-tensors chooses, as it does for llm-compressor."""
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(source))
    apply_quantization_config(built, QuantizationConfig(config_groups=groups, ignore=ignore))
    chosen = {name: it.quantization_scheme for name, it in built.named_modules() if hasattr(it, "quantization_scheme")}
    return {name: equal_of(scheme) for name, scheme in chosen.items()}


def equal_of(scheme):
    return catalog.name_of(rounding_of(Group(**json.loads(json.dumps(scheme.model_dump(), default=str)))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "ignore"),
    [
        ({"FP8_DYNAMIC": ["Linear"]}, ["lm_head", "re:.*visual.*"]),
        ({"W4A16": ["Linear"]}, ["re:.*lm_head", r"re:model\.layers\.0\.", "model.layers.1.mlp.down_proj"]),
        # Only a layer's own name counts, and an expression matches from the start.
        ({"W8A8": ["Linear"]}, ["lm_head", "model.layers.0", "mlp", "*o_proj", "re:down_proj", "re:.*1.self_attn$"]),
        ({"W4A16_ASYM": [r"re:.*mlp\.\w+_proj"], "FP8_DYNAMIC": [r"re:.*\.(q|k|v)_proj$"]}, []),
        # A name wins over an expression, and that over the class, in whatever order they stand.
        (
            {
                "named": {"targets": ["model.layers.0.mlp.down_proj"], "weights": INT4},
                "second": {"targets": ["re:.*mlp.*proj"], "weights": INT4 | {"symmetric": False}},
                "first": {"targets": ["re:.*down_proj"], "weights": INT4 | {"group_size": 64}},
                "rest": {"targets": ["Linear"], "weights": FP8, "input_activations": BY_TOKEN},
            },
            ["lm_head"],
        ),
    ],
)
def test_the_recipe_selects_what_compressed_tensors_does(groups, ignore, imported, model):
    assert imported(QuantizationModifier={"config_groups": groups, "ignore": ignore}).code == 0
    assert our_selection(model()) == their_selection(model(), groups, ignore)


@pytest.mark.parametrize("name", PRESET_SCHEMES)
def test_each_preset_gets_its_exact_equal_or_is_refused_by_name(name, imported):
    equal = equal_of(preset_name_to_scheme(name, ["Linear"]))
    done = imported(QuantizationModifier=USUAL | {"scheme": name})
    words = [f"recipe.scheme={name}", "gpu=h100"]
    if equal is None:
        assert (done.code, done.out, name in done.err) == (2, "", True)
        with pytest.raises(RequestError, match=r"no exact equal|not a known"):
            request_from(words)
    else:
        assert done.keys["scheme"] == equal
        assert request_from(words).recipe.scheme == ("int8" if name == "INT8" else equal)


def test_every_name_stands_for_a_scheme():
    assert {*read_conf("other_tools")["presets"].values()} <= catalog.schemes().keys()
    assert request_from(["recipe.scheme=w_int8_a_int8_per_token_dynamic", "gpu=h100"]).recipe.scheme == "ptpc_int8"
    with pytest.raises(RequestError, match="quantize=ptpc_fp8"):
        request_from(["recipe=FP8_DYNAMIC", "gpu=h100"])


@pytest.mark.slow
def test_algorithms_keep_their_settings_and_the_recipe_runs(imported, model, text, cli):
    cache = FP8 | {"strategy": "tensor"}
    done = imported(
        SmoothQuantModifier={"smoothing_strength": 0.8},
        GPTQModifier=USUAL | {"scheme": "W8A8", "dampening_frac": 0.1, "kv_cache_scheme": cache, "actorder": "weight"},
    )
    assert "actorder is left out" in done.out
    assert {key: done.keys[key] for key in ("algorithm", "smoothing_strength", "gptq_damping", "kv_cache")} == {
        "algorithm": ["smoothquant", "gptq"],
        "smoothing_strength": 0.8,
        "gptq_damping": 0.1,
        "kv_cache": "fp8",
    }
    job = ["recipe=./ours.yaml", "gpu=mi300x", f"model={model()}", *text, "recipe.export.format=safetensors"]
    assert cli(*job, "output_dir=run").code == 0
    smooth, gptq = config_of(Path("run/model"))["quantization_config"]["algo_config"]
    assert (smooth["alpha"], gptq["damp_percent"]) == (0.8, 0.1)


@pytest.mark.parametrize(
    ("modifiers", "named"),
    [
        ({"SparseGPTModifier": {"sparsity": 0.5}, "QuIPModifier": None}, ["SparseGPTModifier", "QuIPModifier"]),
        ({"AutoRoundModifier": USUAL}, ["AutoRoundModifier"]),
        ({"GPTQModifier": USUAL | {"actorder": "group"}}, ["actorder: group"]),
        ({"GPTQModifier": USUAL | {"weight_observer": "mse", "unheard_of": 1}}, ["observer mse", "unheard_of"]),
        ({"GPTQModifier": USUAL | {"ignore": []}}, ["lm_head"]),
        ({"GPTQModifier": USUAL | {"targets": ["Linear", "Embedding"]}}, ["Embedding"]),
        ({"GPTQModifier": USUAL | {"kv_cache_scheme": FP8 | {"strategy": "attn_head"}}}, ["attn_head"]),
        ({"GPTQModifier": USUAL | {"targets": "re:.*mlp"}, "QuantizationModifier": USUAL}, ["some layers alone"]),
        ({"SmoothQuantModifier": {"mappings": [[["a"], "b"]]}, "GPTQModifier": USUAL}, ["mappings"]),
        ({"QuantizationModifier": {"kv_cache_scheme": FP8 | {"strategy": "tensor"}}}, ["no weights"]),
        (
            {"GPTQModifier": {"config_groups": {"g": {"targets": ["Linear"], "weights": INT4 | {"num_bits": 3}}}}},
            ["int3"],
        ),
        ({"GPTQModifier": USUAL | {"ignore": ["re:(", "lm_head"]}}, ["no regular expression"]),
        ({"GPTQModifier": USUAL | {"ignore": ["lm_head", "re:("]}}, ["no regular expression"]),
        ({"GPTQModifier": USUAL | {"targets": ["Linear", "re:.*embed_tokens"]}}, ["embed_tokens"]),
        ({"GPTQModifier": USUAL | {"dampening_frac": 0}}, ["gptq_damping"]),
        ({"AWQModifier": USUAL | {"targets": "re:.*q_proj"}, "QuantizationModifier": USUAL}, ["beside another"]),
        ({"GPTQModifier": USUAL | {"ignore": 7}}, ["not laid out"]),
    ],
)
def test_what_has_no_equal_is_refused_by_name(modifiers, named, imported):
    done = imported(**modifiers)
    assert (done.code, done.out) == (2, "")
    assert [name for name in named if name not in done.err] == []


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("r.yaml", "a_stage: !!python/object/apply:os.mkdir [made]", "YAML tags"),
        ("r.py", "import os; os.mkdir('made')", "It is a program"),
        ("r.yaml", "scheme: fp8", "neither a stage"),
        ("config.json", '{"quantization_config": {"quant_method": "bitsandbytes"}}', "bitsandbytes"),
        ("config.json", '{"model_type": "llama"}', "neither a stage"),
    ],
)
def test_a_file_is_only_data(name, content, said, imported):
    Path(name).write_text(content)
    done = imported(name)
    assert (done.code, said in done.err, Path("made").exists()) == (2, True, False)


@pytest.mark.parametrize("export", ["safetensors", "compressed-tensors"])
def test_a_checkpoints_config_gives_the_recipe_that_makes_it(export, imported, quantized, model):
    words = ["recipe.layers={*down_proj: uint4_wo_32}", "recipe.exclude_layers=[*0.self_attn]"]
    words += [f"recipe.export.format={export}"]
    done = imported(quantized("llama", *words).model_path)
    assert (done.keys["kv_cache"], done.keys.get("export", {"format": "safetensors"})["format"]) == ("fp8", export)
    planned = plan_of(model(), "recipe=fp8", *words).selection.schemes
    assert our_selection(model()) == {layer.name: scheme for layer, scheme in planned.items()}


def as_quark_declares(scheme):
    return json.loads(json.dumps(specs.scheme_config(scheme).to_dict() | {"exclude": ["lm_head"]}))


@pytest.mark.parametrize("scheme", catalog.schemes())
def test_each_of_quarks_schemes_is_known_from_its_config(scheme, imported):
    Path("config.json").write_text(json.dumps({"quantization_config": as_quark_declares(scheme)}))
    done = imported("config.json")
    assert done.keys == {"scheme": scheme}, done.err


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda it: it["exclude"].append("model.layers.[0-2].*"), "set of characters"),
        (lambda it: it["exclude"].append("re:.*mlp"), "re:.*mlp"),
        (lambda it: it["global_quant_config"]["weight"].update(symmetric=False), "asymmetric"),
        (lambda it: it["global_quant_config"]["weight"].update(observer_cls="PerTensorMSEObserver"), "MSEObserver"),
        (lambda it: it.update(softmax_quant_spec=it["global_quant_config"]["weight"]), "attention"),
        (lambda it: it.update(algo_config=[{"name": "rotation"}]), "rotation"),
    ],
)
def test_what_has_no_equal_in_quarks_config_is_refused_by_name(change, named, imported):
    declared = as_quark_declares("int8")
    change(declared)
    Path("config.json").write_text(json.dumps({"quantization_config": declared}))
    done = imported("config.json")
    assert (done.code, named in done.err) == (2, True), done.err


def test_an_expression_can_be_typed_and_is_printed_so_that_it_can():
    layers = {r"re:.*\.(gate|up)_proj$": "nvfp4", r"re:model\.layers\.[0-9]{1,2}\.": "fp8"}
    assert request_from(["recipe=fp8", "gpu=b200", overrides.for_layers(layers)]).recipe.layers == layers
    typed = ["recipe.layers={re:.*down_proj$: W4A16, first:1: fp8}", "recipe.exclude_layers=[re:.*gate$]"]
    recipe = request_from(["recipe=fp8", "gpu=b200", *typed]).recipe
    assert recipe.layers == {"re:.*down_proj$": "int4_wo_128", "first:1": "fp8"}
    assert recipe.exclude_layers == ("re:.*gate$",)


def test_an_expression_that_never_ends_is_given_up(plan, model):
    answer = plan("recipe=fp8", "gpu=h100", f"model={model()}", r"recipe.exclude_layers=['re:(.|.|..)*\1\1\d{9}']")
    assert (answer["code"], "too long" in answer["reasons"][0]["message"]) == (2, True)
