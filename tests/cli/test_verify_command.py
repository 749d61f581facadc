"""`hyperquant verify`, on checkpoints made by anyone."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import transformers
from helpers import edit_json, edit_tensors, tensors_in
from plain_quark import export_with_quark

SAMPLES = [list(range(2, 300))]
LAYER = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def by_quark(model, tmp_path_factory):
    return export_with_quark(model(), tmp_path_factory.mktemp("quark"), "fp8", SAMPLES, kv_cache_scheme="fp8")


@pytest.fixture
def verify(cli):
    def run(*words):
        done = cli("verify", *words, "--json")
        answer = json.loads(done.out)
        assert done.code == (0 if answer["ok"] else 3)
        return "\n".join(f"{fault['where']}: {fault['message']}" for fault in answer["faults"])

    return run


def test_a_clean_export_passes_and_says_what_it_could_not_check(by_quark, model, cli):
    alone, paired = cli("verify", by_quark), cli("verify", by_quark, "--source", model(), "--gpu", "MI300X")
    assert (alone.code, paired.code) == (0, 0)
    assert "excluded tensors are unchanged (needs --source)" in alone.out
    assert "Not checked" not in paired.out


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_quarks_own_moe_export_is_read_under_its_own_names(model_type, model, verify, tmp_path):
    export = export_with_quark(model(model_type), tmp_path / "quark", "ptpc_fp8", SAMPLES)
    faults = verify(export, "--source", model(model_type))
    assert [line for line in faults.splitlines() if "mlp.gate: It is BF16" not in line] == []


def test_files_as_transformers_saves_them_again_are_no_fault(model, verify, tmp_path):
    source = Path(shutil.copytree(model(), tmp_path / "old"))

    def in_the_old_style(config):
        config.update(rope_theta=config.pop("rope_parameters")["rope_theta"], torch_dtype=config.pop("dtype"))
        del config["mlp_bias"]

    edit_json(source / "config.json", in_the_old_style)
    edit_json(source / "generation_config.json", lambda config: config.update(transformers_version="4.42"))
    (source / "special_tokens_map.json").write_text('{"bos_token": "<s>"}')
    (source / "README.md").write_text("A card.")
    export = export_with_quark(source, tmp_path / "quark", "int4_wo_32", SAMPLES)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(export)
    assert verify(export, "--source", source) == ""


def unquantize_keys(folder, source):
    keys = "model.layers.0.self_attn.k_proj"

    def change(tensors):
        del tensors[f"{keys}.weight_scale"], tensors[f"{keys}.input_scale"]
        tensors[f"{keys}.weight"] = tensors_in(source)[f"{keys}.weight"]

    edit_tensors(folder, change)
    edit_json(folder / "config.json", lambda config: config["quantization_config"]["exclude"].append(keys))


def in_tensors(change):
    return lambda folder, _: edit_tensors(folder, change)


def in_json(file, change):
    return lambda folder, _: edit_json(folder / file, change)


def kv_scales(tensors):
    return [name for name in tensors if name.endswith("output_scale")]


@pytest.mark.parametrize(
    ("plant", "expected", "needs_source"),
    [
        (
            in_tensors(lambda t: t[f"{LAYER}.weight_scale"].fill_(float("nan"))),
            f"{LAYER}.weight_scale: This scale is NaN",
            False,
        ),
        (
            in_tensors(lambda t: [t.pop(name) for name in kv_scales(t)]),
            "1.self_attn.v_proj.output_scale: This KV",
            False,
        ),
        (
            in_tensors(lambda t: [t[name].fill_(1) for name in kv_scales(t)]),
            "k_proj.output_scale: This scale is 1.0",
            False,
        ),
        (
            in_tensors(lambda t: t.update({f"{LAYER}.weight": t[f"{LAYER}.weight"].bfloat16()})),
            f"{LAYER}.weight: It is BF16",
            False,
        ),
        (in_tensors(lambda t: t.pop(f"{LAYER}.weight")), f"{LAYER}.weight", False),
        (in_tensors(lambda t: [t.pop(name) for name in list(t) if "layers.1." in name]), "layers.1", False),
        (in_tensors(lambda t: t.pop("model.norm.weight")), "model.norm.weight: The source has", True),
        (in_tensors(lambda t: t["model.norm.weight"].mul_(2)), "model.norm.weight: It is not quantized", True),
        (
            lambda folder, _: (folder / "model.safetensors").write_bytes(b"\1" * 99),
            "model.safetensors: It is truncated",
            False,
        ),
        (lambda folder, _: (folder / "model.safetensors").unlink(), "model.safetensors", False),
        (lambda folder, _: (folder / "tokenizer.json").unlink(), "tokenizer.json", False),
        (lambda folder, _: (folder / "generation_config.json").unlink(), "generation_config.json", True),
        (
            in_json("generation_config.json", lambda c: c.update(eos_token_id=9)),
            "generation_config.json: It differs",
            True,
        ),
        (
            in_json("tokenizer_config.json", lambda c: c.update(eos_token="<s>")),
            "tokenizer_config.json: It differs",
            True,
        ),
        (in_json("config.json", lambda c: c.update(rms_norm_eps=0.1)), "config.json: rms_norm_eps", True),
        (in_json("config.json", lambda c: c["quantization_config"].update(exclude=[])), "lm_head: It is BF16", False),
        (in_json("config.json", lambda c: c["quantization_config"].pop("export")), "quantization_config.export", False),
        (unquantize_keys, "model.layers.0.self_attn.k_proj is excluded", False),
    ],
)
def test_a_fault_planted_in_quarks_export_is_named(plant, expected, needs_source, by_quark, model, verify, tmp_path):
    folder = Path(shutil.copytree(by_quark, tmp_path / "planted"))
    plant(folder, model())
    assert expected in verify(folder, "--source", model())
    assert needs_source or expected in verify(folder)


def test_quarks_granite_export_is_found_out(model, verify, tmp_path):
    export = export_with_quark(model("granitemoehybrid"), tmp_path / "quark", "fp8", SAMPLES)
    faults = verify(export, "--source", model("granitemoehybrid"))
    assert "router.weight" in faults
    assert "loader for granitemoehybrid does not know this name" in faults


def test_the_engines_rules_follow_tp_and_gpu(quantized, verify):
    run = quantized("llama", "recipe.scheme=int4_wo_128").run_folder
    assert verify(run) == ""
    assert "does not divide by 128" in verify(run, "--tp", 2)
    assert "unsupported on mi210" in verify(quantized("llama").run_folder, "--gpu", "mi210")


@pytest.mark.parametrize("verb", ["verify", "inspect"])
@pytest.mark.parametrize("path", ["./missing", ".", "./broken.gguf"])
def test_what_is_no_checkpoint_is_exit_2(verb, path, cli):
    Path("broken.gguf").write_bytes(b"GGUF\3\0\0\0\1")
    assert cli(verb, path).code == 2


def test_an_error_that_nobody_foresaw_has_no_traceback(by_quark, cli, monkeypatch, tmp_path):
    folder = Path(shutil.copytree(by_quark, tmp_path / "odd"))
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(exclude=7))
    assert cli("verify", folder).code == 3
    monkeypatch.setitem(sys.modules, "gguf", None)
    done = cli("inspect", "any.gguf")
    assert (done.code, "pip install gguf" in done.err) == (3, True)
