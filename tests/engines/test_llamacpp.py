"""GGUF through the real llama.cpp."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import transformers
from helpers import edit_json
from tiny_families import save_family

import hyperquant
from hyperquant.config import catalog
from hyperquant.config.compose import request_from
from hyperquant.core.conf import read_conf
from hyperquant.formats.gguf.layout import layout_of
from hyperquant.formats.gguf.llamacpp import LlamaCpp, locate, setup_folder
from hyperquant.jobs.planner import judge
from hyperquant.serve.server import complete, describe_server, serving

pytestmark = pytest.mark.engines
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
Q4 = "gguf_q4_k_m"
# The converter finds the attention blocks only by the keys and words of the releases, which transformers does not save.
AS_RELEASED = {
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "qwen3_next": {"full_attention_interval": 2},
}


@pytest.fixture(scope="session")
def convertible(model):
    """The converter takes only tokenizers that it knows, so these tiny models get SmolLM2's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)

    def make(model_type="llama", **changes):
        folder = model(model_type, vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2, **changes)
        tokenizer.save_pretrained(folder)
        (folder / "LICENSE").write_text("Be kind.")
        return folder

    return make


def plan_of(source, *words):
    return judge(request_from([f"recipe={Q4}", "gpu=t4", f"model={source}", *words])).plan


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def test_we_know_every_type_that_llamacpp_lists():
    usage = subprocess.run([locate("llama-quantize"), "--help"], capture_output=True, text=True, check=False).stdout
    table = read_conf("gguf")
    assert set(re.findall(r"\d+  or  (\w+)", usage)) == {*table["schemes"], *table["aliases"]}


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("llama", {"hidden_size": 288, "intermediate_size": 1024, "num_attention_heads": 3, "num_key_value_heads": 1}),
        ("mistral", {"hidden_size": 256, "intermediate_size": 1024, "num_key_value_heads": 1}),
        ("mixtral", {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 8}),
    ],
)
def test_each_types_size_is_predicted(model_type, shape, convertible, tmp_path):
    source = convertible(model_type, num_hidden_layers=32, **shape)
    plan = plan_of(source)
    converted = tmp_path / "source.gguf"
    LlamaCpp(plan.request).convert(plan.source, converted)
    metadata = gguf.GGUFReader(converted).data_offset
    ratios = {}
    for kind in catalog.formats()["gguf"].schemes:
        layout = layout_of(plan_of(source, f"recipe.scheme={kind}"))
        words = [locate("llama-quantize"), "--dry-run", converted, kind]
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
        assert (done.returncode != 0) == any(layout.problems()), kind
        if done.returncode == 0:
            ratios[kind] = layout.bytes / (
                metadata + 2**20 * float(re.search(r"quant size *= *([\d.]+) MiB", done.stderr)[1])
            )
    assert {kind: ratio for kind, ratio in ratios.items() if abs(ratio - 1) > 0.03} == {}


@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_layers_and_exclusions_reach_the_file(model_type, convertible, quantized):
    words = ["recipe.layers={*down_proj:Q4_1}", "recipe.exclude_layers=[*0.self_attn.q_proj,lm_head]"]
    result = quantized(convertible(model_type), *words, recipe=Q4)
    types = types_in(result.model_path)
    assert {kind for name, kind in types.items() if "ffn_down" in name} == {"Q4_1"}
    assert [types[f"{name}.weight"] for name in ("blk.0.attn_q", "token_embd", "blk.1.attn_q")] == [
        "BF16",
        "BF16",
        "Q5_0",
    ]
    assert 0 < result.fidelity.kl < 0.05
    assert str(Path(result.run_folder)).encode() not in Path(result.model_path).read_bytes()
    beside = {path.name for path in Path(result.model_path).parent.iterdir() if path.suffix != ".gguf"}
    assert beside - {"README.source.md"} == {"LICENSE", "README.md"}


CANNOT_LOAD_MTP = pytest.mark.xfail(
    raises=hyperquant.RunError,
    strict=True,
    reason="setup's converter writes an MTP block that its programs do not know",
)


@pytest.mark.parametrize(
    "family", ["granitemoehybrid", "lfm2_moe", "phi3", pytest.param("qwen3_next", marks=CANNOT_LOAD_MTP)]
)
def test_each_kind_of_block_converts_and_has_the_predicted_size(family, quantized, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    # llama.cpp would look for Phi-3's own tokens in a model with that name.
    source = save_family(tmp_path / "source", family, vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2)
    tokenizer.save_pretrained(source)
    edit_json(source / "config.json", lambda config: config.update(AS_RELEASED.get(family, {})))
    named_build = []
    if family in read_conf("gguf")["setup"]["unloadable"]:
        # Naming the build gets it past the plan's refusal, so that this fails once the refusal is no longer needed.
        named_build = [f"llamacpp_dir={setup_folder()}"]
    result = quantized(source, *named_build, recipe="gguf_q8_0")
    assert 0 < result.fidelity.kl < 0.05

    # The vocabulary's tables would hide an error in the blocks.
    layout = layout_of(plan_of(source, "recipe.scheme=Q8_0"))
    predicted = sum(
        layer.elements for layer, kind in layout.types.items() if kind == "Q8_0" and layer.block is not None
    )
    found = 0
    for tensor in gguf.GGUFReader(result.model_path).tensors:
        if tensor.name.startswith(("blk.0.", "blk.1.")) and tensor.tensor_type.name == "Q8_0":
            found += tensor.n_elements
    assert found == predicted


@pytest.mark.parametrize("kind", ["Q1_0", "TQ2_0", "IQ2_XXS", "Q2_K", "F16"])
def test_the_narrowest_and_widest_types_pass_verification(kind, convertible, quantized):
    source = convertible("mistral", hidden_size=256)
    result = quantized(source, f"recipe.scheme={kind}", "recipe.evaluation.text=null", recipe=Q4)
    assert result.size.export_bytes == pytest.approx(plan_of(source, f"recipe.scheme={kind}").export_bytes, rel=0.03)


def test_a_gguf_source_gives_the_same_weights_and_needs_no_data_set(convertible, quantized, text, tmp_path):
    plan = plan_of(convertible())
    source = tmp_path / "source.gguf"
    LlamaCpp(plan.request).convert(plan.source, source)
    ours, theirs = (quantized(origin, recipe=Q4) for origin in (source, convertible()))
    tensors = (gguf.GGUFReader(result.model_path).tensors for result in (ours, theirs))
    assert all((a.data == b.data).all() for a, b in zip(*tensors, strict=True))
    assert ours.fidelity.kl == pytest.approx(theirs.fidelity.kl, rel=0.3)
    short = [f"recipe.{part}.{key}" for part in ("calibration", "evaluation") for key in ("samples=2", "seq_len=64")]
    for name in ("general", "self"):
        words = [*short, f"recipe.calibration.dataset={name}", f"recipe.evaluation.text={name}"]
        result = hyperquant.run(Q4, "t4", model=source, overrides=words)
        assert (result.calibration.tokens, result.fidelity.kl > 0) == (128, True)


def test_a_tokenizer_that_llamacpp_reads_otherwise_is_caught(convertible, cli, text):
    source = shutil.copytree(convertible(), Path("source"))
    data = json.loads((source / "tokenizer.json").read_text())
    data["normalizer"] = {"type": "Replace", "pattern": {"String": "café"}, "content": "cafe"}
    (source / "tokenizer.json").write_text(json.dumps(data))
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend"}))
    done = cli("recipe=gguf_q8_0", "gpu=t4", "model=source", *text, "output_dir=run")
    assert (done.code, "source's tokens" in done.err, Path("run/model").exists()) == (3, True, False), done.err


def test_it_goes_on_from_the_converted_source(convertible, cli, text, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    words = [f"recipe={Q4}", "gpu=t4", f"model={convertible()}", *text, "output_dir=run"]
    with monkeypatch.context() as patch:
        patch.setattr(LlamaCpp, "quantize", interrupt)
        assert cli(*words).code == 130
    done = cli(*words)
    assert (done.code, done.err.count("Going on from")) == (0, 2)


def test_a_search_chooses_among_gguf_types(convertible, quantized):
    source = convertible("mistral", hidden_size=256)
    small, large = (
        quantized(source, "engine=llamacpp", f"recipe.goal.max_kl={kl}", recipe="auto") for kl in (0.1, 0.004)
    )
    assert (small.status, large.status) == ("done", "done")
    assert {small.scheme, large.scheme} <= set(catalog.formats()["gguf"].schemes)
    assert small.size.export_bytes < large.size.export_bytes


def test_smollm2_answers_from_llama_server(text):
    result = hyperquant.run(Q4, "t4", model=SMOLLM, overrides=[*text, "recipe.evaluation.text=null"])
    with serving(request_from([f"recipe={Q4}", "gpu=t4", "context=256"]), Path(result.model_path), True) as url:
        assert "Paris" in complete(describe_server(url), "The capital of France is", 8)
