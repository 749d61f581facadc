"""Our exports as ATOM's own config parser reads them. It is on no package index, so ATOM_CHECKOUT names a clone."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import releases
from family_runs import verdict_on
from helpers import text_of
from in_engines import BATCHES
from plans import exporter_for

from hyperquant.config import catalog
from hyperquant.model.engine_names import module_of

CHECKOUT = os.environ.get("ATOM_CHECKOUT")
pytestmark = [pytest.mark.engines, pytest.mark.skipif(not CHECKOUT, reason="ATOM_CHECKOUT names no clone of ROCm/ATOM")]

AS_ATOM_HAS_IT = {
    None: ["No", "bfloat16", True],
    "fp8": ["per_Tensor", "float8_e4m3fn", False],
    "ptpc_fp8": ["per_Token", "float8_e4m3fn", True],
    "fp8_block": ["per_1x128", "float8_e4m3fn", True],
    "mxfp8": ["per_1x32", "float8_e4m3fn", True],
    "mxfp4": ["per_1x32", "float4_e2m1fn_x2", True],
    "mxfp4_weight_only": ["per_1x32", "float4_e2m1fn_x2", True],
}
# What turns a checkpoint's names into those of ATOM's modules. They were read from its classes.
_FUSED = {r"\.(gate|up)_proj$": ".gate_up_proj", r"\.[qkv]_proj$": ".qkv_proj"}
_DEEPSEEK = _FUSED | {r"\.(q_a_proj|kv_a_proj_with_mqa)$": ".fused_qkv_a_proj"}
_QWEN = _FUSED | {r"^model\.language_model\.": "model.", r"_proj_(qkv|z)$": "_proj_qkvz", r"_proj_[ab]$": "_proj_ba"}
CLASSES = {
    "DeepSeek-V3": ("deepseek_v2.py", "DeepseekV2ForCausalLM", _DEEPSEEK),
    "GLM-5.2-FP8": ("deepseek_v2.py", "DeepseekV2ForCausalLM", _DEEPSEEK),
    "Kimi-K2.5": ("kimi_k25.py", "KimiK25ForCausalLM", _DEEPSEEK | {r"^language_model\.": ""}),
    "Llama-3.1-70B-Instruct-FP8": ("llama.py", "LlamaForCausalLM", _FUSED),
    "MiniMax-M2.5": ("minimax_m2.py", "MiniMaxM2ForCausalLM", _FUSED),
    "Qwen3.5-397B-A17B": ("qwen3_5.py", "Qwen3_5ForConditionalGenerationTextOnly", _QWEN),
}


def read_by_atom(plan, name):
    """For each ordinary layer: how it is stored, and how ATOM takes it."""
    exporter_for(plan).write(BATCHES, Path("export"))
    class_file, class_name, renamings = CLASSES[name]
    stored = {}
    for layer in plan.anatomy.layers:
        module = module_of(layer)
        for pattern, replacement in renamings.items():
            module = re.sub(pattern, replacement, module)
        if layer.is_ordinary:
            module = module.replace("mtp.layers.0", f"mtp.layers.{plan.source.block_count}")
            stored[module] = AS_ATOM_HAS_IT.get(plan.selection.stored.get(layer))

    command = [sys.executable, Path(__file__).with_name("in_atom.py"), CHECKOUT, "export", class_file, class_name]
    done = subprocess.run(command, input=json.dumps(list(stored)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return stored, json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "words", ["recipe=mxfp4_moe_fp8", "recipe=mxfp8", "recipe=mxfp4 recipe.include_layers=[mlp,experts,mtp]"]
)
@pytest.mark.parametrize("name", CLASSES)
def test_atom_takes_each_layer_as_it_is_stored(name, words, tmp_path):
    verdict = verdict_on(releases.save(tmp_path, name), "engine=atom", *words.split())
    assert text_of(verdict.reasons) == ""
    stored, taken = read_by_atom(verdict.plan, name)
    assert taken == stored


@pytest.mark.parametrize("scheme", ["int4_wo_32", "ptpc_int8"])
def test_atom_takes_integers_for_bf16_which_is_why_they_are_refused(scheme, tmp_path):
    name = "Llama-3.1-70B-Instruct-FP8"
    verdict = verdict_on(releases.save(tmp_path, name), "engine=atom", f"recipe.scheme={scheme}")
    assert "takes integer weights for BF16" in text_of(verdict.refusals)
    assert {dtype for _, dtype, _ in read_by_atom(verdict.plan, name)[1].values()} == {"bfloat16"}


def test_the_architectures_are_those_of_atoms_table():
    code = Path(CHECKOUT, "atom/model_engine/model_runner.py").read_text()
    table = code.partition("support_model_arch_dict = {")[2].partition("\n}")[0]
    assert set(re.findall(r'^    "(\w+)":', table, re.MULTILINE)) == set(catalog.engine("atom").architectures)
