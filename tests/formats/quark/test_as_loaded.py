"""An export carries the engines' names, and `verify` finds an export that lacks them."""

from functools import cache

import pytest
import torch
from helpers import edit_json, edit_tensors, tensors_in, text_of
from plans import exporter_for, plan_of
from tiny_families import save_family

from hyperquant.config import catalog
from hyperquant.config.catalog import name_of
from hyperquant.formats import format_named
from hyperquant.formats.quark.contents import QuarkConfig
from hyperquant.model.expansion.quark import scheme_of
from hyperquant.quantize.quark_adapter.specs import quantization_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def planned(source):
    return lambda family, *words: plan_of(source(family), "recipe=ptpc_fp8", "allow_emulated=true", *words)


@pytest.fixture
def export(planned, tmp_path):
    def write(family, *words):
        exporter_for(planned(family, *words)).write([[list(range(3, 60))]], tmp_path / "export")
        return tmp_path / "export"

    return write


def faults(folder, engine="vllm"):
    return text_of(format_named("quark").check(folder, None, catalog.engine(engine), 1, None).faults)


def forget(folder, ending):
    """Leaves the config as a tool would that knows only the checkpoint's names."""

    def change(config):
        config = config["quantization_config"]
        config["exclude"] = [name for name in config["exclude"] if not name.endswith(ending)]
        for name in list(config["layer_quant_config"]):
            if name.endswith(ending):
                del config["layer_quant_config"][name]

    edit_json(folder / "config.json", change)


@pytest.mark.parametrize(
    ("family", "words", "engine", "name", "written"),
    [
        ("granitemoehybrid", "recipe.exclude_layers=[*mamba*]", "vllm", "0.mixer.out_proj", "unquantized"),
        ("granitemoehybrid", "recipe.exclude_layers=[*mamba*]", "vllm", "0.mixer.in_proj", "unquantized"),
        ("granitemoehybrid", "recipe.exclude_layers=[*mamba*]", "sglang", "0.mixer.in_proj", "unquantized"),
        ("granitemoehybrid", "recipe.layers={*mamba.out_proj:int8}", "vllm", "0.mixer.out_proj", "int8"),
        ("falcon_h1", "recipe.exclude_layers=[*1.mamba]", "vllm", "model.3.mixer.in_proj", "unquantized"),
        ("minimax_m2", "recipe.exclude_layers=[*1.*experts]", "vllm", "1.mlp.experts", "unquantized"),
        ("minimax_m2", "recipe.layers={*1.*experts:mxfp4}", "vllm", "1.mlp.experts", "mxfp4"),
        ("glm4", "recipe.layers={*1.mlp:int8}", "vllm", "1.mlp.gate_proj", "int8"),
        ("llama", "recipe.exclude_layers=[*self_attn]", "sglang", "1.self_attn.qkv_proj", "unquantized"),
    ],
)
def test_an_export_without_the_engines_name_is_found(family, words, engine, name, written, export):
    folder = export(family, words)
    assert faults(folder, engine) == ""
    forget(folder, name)
    assert f"It is {written}, but " in faults(folder, engine)
    assert name in faults(folder, engine)
    assert "in the config, and so loads it as ptpc_fp8" in faults(folder, engine)
    assert faults(folder, "transformers") == ""


def test_a_draft_heads_stacked_experts_are_excluded(export):
    folder = export("qwen3_5_moe")

    def stack(tensors):
        for name in [name for name in tensors if name.startswith("mtp.") and ".experts." in name]:
            del tensors[name]
        tensors["mtp.layers.0.mlp.experts.gate_up_proj"] = torch.ones(4, 256, 128)
        tensors["mtp.layers.0.mlp.experts.down_proj"] = torch.ones(4, 128, 128)

    def forget_them(config):
        declared = config["quantization_config"]
        declared["exclude"] = [name for name in declared["exclude"] if not name.startswith("mtp.layers.0.mlp.experts")]

    edit_tensors(folder, stack)
    assert faults(folder) == ""
    edit_json(folder / "config.json", forget_them)
    assert "mtp.layers.0.mlp.experts: It is unquantized, but vLLM" in faults(folder)


@pytest.mark.parametrize(
    ("family", "entry"), [("deepseek_v3", "model.layers.2"), ("glm4_moe", "re:model[.]decoder[.]")]
)
def test_sglangs_name_for_a_draft_block_is_excluded(family, entry, planned):
    assert entry in quantization_config(planned(family), [])["exclude"]


def test_the_layers_on_which_vllm_ignores_overrides_get_the_global_scheme(export):
    folder = export("phi3", "recipe.layers={*qkv_proj:ptpc_int8,*gate_up_proj:ptpc_int8}")
    assert faults(folder) == ""

    def as_overrides(config):
        config = config["quantization_config"]
        declared = QuarkConfig(config)
        assert name_of(scheme_of(declared.global_config)) == "ptpc_int8"
        usual = declared.layer_config("model.layers.0.mlp.down_proj")
        config["layer_quant_config"] = dict.fromkeys(["*qkv_proj", "*gate_up_proj"], declared.global_config)
        config["global_quant_config"] = usual

    edit_json(folder / "config.json", as_overrides)
    assert "It is ptpc_int8, but vLLM ignores the config's entry for it, and so loads it as ptpc_fp8" in faults(folder)


@pytest.mark.parametrize(
    ("family", "module", "first", "second"),
    [
        ("deepseek_v3", "model.layers.0.self_attn", "q_a_proj", "kv_a_proj_with_mqa"),
        ("qwen3_5", "model.language_model.layers.0.linear_attn", "in_proj_qkv", "in_proj_z"),
        ("lfm2", "model.layers.0.feed_forward", "w1", "w3"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1", "w1", "w3"),
    ],
)
def test_fused_layers_share_nvfp4s_second_scale(family, module, first, second, export):
    folder = export(family, "recipe.scheme=nvfp4")
    tensors = tensors_in(folder)
    assert tensors[f"{module}.{first}.weight_scale_2"] == tensors[f"{module}.{second}.weight_scale_2"]
    assert faults(folder) == ""
    edit_tensors(folder, lambda tensors: tensors[f"{module}.{first}.weight_scale_2"].mul_(2))
    assert "keeps one weight_scale_2 for them, but theirs differ" in faults(folder)
