"""This year's large releases, built tiny: one command each, for an MI355X and for an MI300X."""

import shlex
import shutil
from functools import cache
from pathlib import Path

import pytest
import releases
import torch
from family_runs import verdict_on
from helpers import config_of, edit_json, edit_tensors, tensors_in, text_of
from plans import exporter_of, plan_of
from quantized_sources import bytes_of
from releases import RELEASES
from tiny_families import FAMILIES, save_family

import hyperquant
from hyperquant.planning.fit import kv_cache_of
from hyperquant.text.sources import read_corpus, text_source

pytestmark = pytest.mark.slow

SHORT = [f"recipe.{part}.{key}" for part in ("calibration", "evaluation") for key in ("samples=4", "seq_len=48")]
DRAFT = "model.layers.2"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return cache(lambda name: releases.save(tmp_path_factory.mktemp("release"), name))


def run(source, *words, recipe="mxfp4_moe", gpu="mi355x"):
    return hyperquant.run(recipe, gpu, model=source, overrides=[*SHORT, *words])


@pytest.mark.parametrize("gpu", ["mi355x", "mi300x"])
@pytest.mark.parametrize("name", RELEASES)
def test_a_release_goes_to_a_verified_export_that_is_no_larger(name, gpu, release, cli):
    recipe, *words = RELEASES[name].commands[gpu == "mi300x"].removeprefix("recipe=").split()
    result = run(release(name), *words, recipe=recipe, gpu=gpu)
    plan = plan_of(release(name), f"recipe={recipe}", f"gpu={gpu}", *words)

    assert bytes_of(tensors_in(result.model_path)) <= bytes_of(tensors_in(release(name)))
    assert result.status == "done"
    assert result.size.export_bytes == pytest.approx(plan.export_bytes, rel=0.02)
    assert (result.fidelity.kl is None) == (name == "Kimi-K3")
    assert ("--speculative-config" in result.serve_command) == bool(plan.anatomy.draft)
    assert cli("verify", result.run_folder, "--source", release(name), "--gpu", gpu).code == 0


def schemes_in_draft(source, *words):
    plan = plan_of(source, "recipe=mxfp4_moe", *words)
    return {(layer.part, scheme) for layer, scheme in plan.selection.schemes.items() if layer.role == "mtp"}


@pytest.mark.parametrize("name", ["DeepSeek-V3", "Qwen3.5-397B-A17B", "DeepSeek-V4-Flash"])
def test_the_draft_head_is_a_role(name, release):
    source = release(name)
    everything = {(part, "mxfp4") for part in ("attention", "experts", "shared_experts")}
    assert schemes_in_draft(source) == set()
    assert schemes_in_draft(source, "recipe.include_layers=[*experts*]") == set()
    assert schemes_in_draft(source, "recipe.include_layers=[experts,mtp]") == {("experts", "mxfp4")}
    assert schemes_in_draft(source, "recipe.include_layers=[mtp]") == everything
    assert schemes_in_draft(source, "recipe.layers={mtp: mxfp4}") == everything
    assert schemes_in_draft(source, "recipe=mxfp4_moe_fp8", "recipe.include_layers=[mtp]") == everything
    like_the_blocks = ["recipe.include_layers=[experts,mtp]", "recipe.layers={attention: ptpc_fp8}"]
    assert schemes_in_draft(source, *like_the_blocks) == {("experts", "mxfp4"), ("attention", "ptpc_fp8")}


@pytest.mark.parametrize("stacked", [False, True])
def test_a_quantized_draft_head_has_the_bytes_of_the_block_that_it_was_copied_from(stacked, release):
    name, draft, block = "DeepSeek-V3.1-NVFP4", DRAFT, "model.layers.1"
    source = release(name).with_name("original")
    if stacked:
        source, draft, block = release("Qwen3.5-397B-A17B"), "mtp.layers.0", "model.language_model.layers.1"
    tensors = tensors_in(run(source, "recipe.include_layers=[experts,mtp]").model_path)

    of_experts = [name for name in tensors if name.startswith(f"{block}.mlp.experts.")]
    assert len(of_experts) == 4 * 3 * 2
    for name in of_experts:
        assert torch.equal(tensors[name.replace(block, draft)], tensors[name])


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["recipe.layers={mtp: fp8}"], "no text is run through the draft head"),
        (
            ["recipe=nf4", "recipe.include_layers=[mlp,mtp]", "recipe.layers={mtp: nf4}"],
            "cannot quantize the draft head",
        ),
        (["recipe=gguf_q8_0", "recipe.layers={mtp: Q8_0}"], "cannot quantize the draft head"),
        (["recipe=auto", "recipe.include_layers=[experts,mtp]"], "cannot choose the draft head's scheme"),
        (["recipe.include_layers=[mlp,mtp]"], "has none of the kinds of layer"),
    ],
)
def test_what_cannot_be_done_to_a_draft_head_is_refused(words, reason, release):
    assert reason in text_of(verdict_on(release("DeepSeek-V3").with_name("original"), *words).reasons)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", ["--speculative-config", '{"method":"mtp","num_speculative_tokens":1}']),
        ("sglang", ["--speculative-algorithm", "EAGLE"]),
        ("atom", ["--method", "mtp"]),
    ],
)
def test_the_serve_command_speculates_where_the_draft_head_fits_the_model(engine, flags, release):
    words = shlex.split(run(release("DeepSeek-V3"), f"engine={engine}").serve_command)
    assert words[words.index(flags[0]) + 1] == flags[1]
    rotated = run(release("DeepSeek-V3"), f"engine={engine}", "recipe.algorithm=rotation")
    assert flags[0] not in rotated.serve_command


def test_the_drafts_agreement_is_that_of_transformers_own_head(tmp_path, text):
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    def lean_on_the_next_token(tensors):
        """A random head never agrees. With blocks that add little, both go mostly by the token that they are given."""
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor.mul_(0.05)
        tensors[f"{DRAFT}.eh_proj.weight"] = 0.06 * torch.cat([torch.eye(128), 0.3 * torch.eye(128)], 1)

    source = save_family(tmp_path / "source", "deepseek_v3", torch.float32)
    edit_tensors(source, lean_on_the_next_token)
    result = run(source, "recipe.include_layers=[experts,mtp]", "recipe.layers={mtp: mxfp4}", *text)

    model = AutoModelForCausalLM.from_pretrained(source)
    # transformers finds the head by the number that it has in the release.
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]
    draft = MtpModel.from_pretrained(model)
    context = exporter_of(result).context
    samples = context.text(read_corpus(text_source(context.plan.recipe, "evaluation"))).samples
    agreements = []
    with torch.no_grad():
        for sample in samples:
            tokens = torch.tensor([sample])
            output = model(tokens, output_hidden_states=True)
            for end in range(2, len(sample)):
                state, positions = output.hidden_states[-1][:, : end - 1], torch.arange(1, end)[None]
                drafted, *_ = draft(tokens[:, 1:end], state, None, positions, None)
                agreements.append(int(drafted) == int(output.logits[0, end - 1].argmax()))

    measured = result.fidelity.draft
    assert measured.tokens == len(agreements)
    assert measured.source == pytest.approx(sum(agreements) / len(agreements))
    assert 0.1 < measured.export != measured.source < 0.95
    assert "Draft head&#39;s agreement" in Path(result.run_folder, "report.html").read_text()


@pytest.mark.parametrize("name", ["DeepSeek-V3", "GLM-5.2-FP8", "DeepSeek-V4-Flash"])
def test_latent_attention_gets_its_fp8_cache_with_no_calibration(name, release):
    plain, cached = (run(release(name), f"recipe.kv_cache={cache}") for cache in ("null", "fp8"))
    plan = exporter_of(cached).plan

    assert cached.calibration.tokens == 0
    assert "--kv-cache-dtype fp8" in cached.serve_command
    assert "kv_cache is left out" not in text_of(cached.warnings)
    assert cached.export_checksums == plain.export_checksums
    assert cached.fidelity.kl != plain.fidelity.kl
    # Sparse attention's own keys, of 128 values and a scale, are in FP8 either way.
    indexers = sum(layer.projection == "index_q" and not layer.in_draft for layer in plan.anatomy.layers)
    keys = indexers * 132 * plan.fit.context // (4 if "V4" in name else 1)
    in_16_bits = kv_cache_of(plan.source, plan.anatomy, 1, False).bytes_at(plan.fit.context)
    assert 2 * (plan.fit.kv_cache_bytes - keys) == in_16_bits - keys


@pytest.mark.parametrize("name", [name for name in FAMILIES if "kv_lora_rank" in FAMILIES[name].settings])
def test_every_latent_cache_is_rounded_a_little_where_no_weight_of_attention_is(name, tmp_path):
    source = save_family(tmp_path / "source", name)
    words = ["recipe.include_layers=[*layers.1.*experts*]", "recipe.scheme=ptpc_fp8"]
    plain, cached = (run(source, *words, f"recipe.kv_cache={cache}") for cache in ("null", "fp8"))
    assert plain.fidelity.kl < cached.fidelity.kl < 0.02
    assert any(loss.layers == "KV cache" and loss.kl > 0 for loss in cached.losses.groups)


def of_a_new_type(source, **more):
    new = Path(shutil.copytree(source, "new")).absolute()

    def rename(config):
        config.update(model_type="next_years", architectures=["NextYearsForCausalLM"], **more)
        config.get("text_config", {}).update(model_type="next_years_text")

    edit_json(new / "config.json", rename)
    return new


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("GLM-5.2-FP8", ["recipe=mxfp4_moe_fp8"]),
        ("Qwen3.5-397B-A17B", ["recipe=mxfp4_moe_fp8", "recipe.kv_cache=null"]),
        ("Kimi-K2.5", ["recipe=ptpc_fp8", "recipe.export.format=compressed-tensors"]),
        ("Nemotron-3-Ultra", ["recipe=mxfp4"]),
        ("Llama-3.1-70B-Instruct-FP8", ["recipe=mxfp8"]),
    ],
)
def test_a_type_that_transformers_does_not_know_gets_the_weights_of_one_that_it_knows(name, words, release, cli):
    recipe, new = words[0].removeprefix("recipe="), of_a_new_type(release(name))
    known, unknown = (run(source, *words[1:], recipe=recipe) for source in (release(name), new))

    shards = [{k: v for k, v in result.export_checksums.items() if "safetensors" in k} for result in (known, unknown)]
    assert shards[0] == shards[1]
    assert unknown.fidelity.kl is None
    assert "fidelity is not measured, and no engine was checked" in text_of(unknown.warnings)
    assert cli("verify", unknown.run_folder, "--source", new).code == 0


def test_a_new_models_own_code_is_not_run_unless_it_is_trusted(release):
    new = of_a_new_type(release("DeepSeek-V3"), auto_map={"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.C"})
    (new / "own.py").write_text("open('ran', 'w').close()")
    result = run(new)

    assert not Path("ran").exists()
    assert "trust_remote_code=true" in text_of(result.warnings)
    assert config_of(result.model_path)["auto_map"] == config_of(new)["auto_map"]
    assert Path(result.model_path, "own.py").exists()


@pytest.mark.parametrize(
    ("words", "key"),
    [
        (["recipe=fp8"], "recipe.scheme"),
        (["recipe=mxfp4_gptq"], "recipe.algorithm"),
        (["recipe=auto"], "recipe.goal"),
        (["recipe=nf4", "recipe.exclude_layers=[experts]"], "recipe"),
        (["recipe.evaluation.max_kl=0.1"], "recipe.evaluation.max_kl"),
        (["recipe.evaluation.tasks=[gsm8k]"], "recipe.evaluation.tasks"),
    ],
)
def test_what_would_run_a_model_of_an_unknown_type_is_refused_by_the_plan(words, key, release):
    [problem] = verdict_on(of_a_new_type(release("DeepSeek-V3")), *words).mistakes
    assert problem.where == key
    assert "has no model of the type next_years" in problem.message
