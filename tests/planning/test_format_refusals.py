"""What a format cannot hold."""

from pathlib import Path

import pytest
from helpers import text_of
from tiny_families import save_family

from hyperquant.formats.gguf import llamacpp

ONNX = ("recipe.export.format=onnx", "recipe.kv_cache=null")


@pytest.mark.parametrize(
    ("model_type", "words", "reason"),
    [
        ("llama", ["recipe=mxfp4", *ONNX], "mxfp4 cannot be written as ONNX"),
        ("mixtral", ["recipe=fp8", *ONNX], "traced"),
        ("gemma2", ["recipe=fp8", *ONNX], "traced"),
        ("llama", ["recipe=fp8", ONNX[0]], "no KV cache"),
        ("llama", ["recipe=fp8", "recipe.export.custom_mode=awq"], "recipe=int4_awq"),
        ("llama", ["recipe=fp8", "recipe.custom_mode=fp8"], "legacy"),
        ("llama", ["recipe=fp8", "recipe.scheme=nf4", "allow_emulated=true"], "Set 'recipe.kv_cache=null'"),
        ("llama", ["recipe=auto", "engine=llamacpp", "recipe.evaluation.tasks=[gsm8k]"], "does not work with GGUF"),
        ("mixtral", ["recipe=nf4"], "exclude *experts*"),
        ("llama", ["recipe=nf4", "engine=vllm"], "Use engine=transformers"),
        ("llama", ["recipe=nf4", "recipe.layers={*mlp:fp8}"], "fp8 cannot be written as bitsandbytes"),
        ("llama", ["recipe=nf4", "recipe.layers={lm_head:nf4}"], "the head and the routers stay"),
        ("llama", ["recipe=fp8", "recipe.layers={*mlp:nf4}"], "nf4 cannot be written as a Quark"),
        ("llama", ["recipe.scheme=q4_k_m"], "Set recipe.export.format=gguf"),
        ("llama", ["recipe=fp8", "recipe.export.format=gguf"], "such as Q4_K_M"),
        ("llama", ["recipe=gguf_q8_0", "engine=vllm"], "Use engine=llamacpp"),
        ("llama", ["recipe=gguf_q8_0", "recipe.algorithm=gptq"], "does not work with GGUF"),
        ("llama", ["recipe=gguf_q8_0", "recipe.evaluation.tasks=[gsm8k]"], "does not work with GGUF"),
        ("llama", ["recipe=gguf_q8_0", "recipe.kv_cache=fp8"], "take no scales"),
        ("llama", ["recipe=gguf_q8_0", "recipe.scheme=F16", "recipe.layers={*mlp:Q8_0}"], "every layer"),
        ("mixtral", ["recipe=gguf_q8_0", "recipe.exclude_layers=[*experts.0]"], "in one tensor"),
        ("mixtral", ["recipe=gguf_q8_0", "recipe.layers={*.gate:Q4_0}"], "quantized router"),
        ("llama", ["recipe=gguf_q8_0", "llamacpp_dir=."], "hyperquant setup llamacpp"),
    ],
)
@pytest.mark.slow
def test_what_a_format_cannot_do_is_refused_before_anything_runs(model_type, words, reason, cli, model):
    done = cli("gpu=mi355x", f"model={model(model_type)}", *words)
    assert (done.code, reason in done.err) == (2, True), done.err
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_a_model_that_setups_llamacpp_cannot_load_is_refused_unless_the_build_is_ones_own(verdict, monkeypatch):
    source = save_family(Path("next"), "qwen3_next")
    words = ["recipe=gguf_q8_0", f"model={source}"]
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("data").absolute()))
    monkeypatch.setenv("PATH", str(Path("own").absolute()))
    refusal = "cannot load a model of the type qwen3_next"
    assert refusal in text_of(verdict(*words).mistakes)
    assert verdict(*words, "llamacpp_dir=own").reasons == []
    assert verdict("recipe=gguf_q8_0").reasons == []

    Path("own").mkdir()
    Path("own", llamacpp.CONVERTER).touch()
    assert verdict(*words).reasons == []
    # Where both are there, the job would run setup's.
    (llamacpp.setup_folder() / "converter").mkdir(parents=True)
    (llamacpp.setup_folder() / "converter" / llamacpp.CONVERTER).touch()
    assert refusal in text_of(verdict(*words).mistakes)
