"""Attention sinks, the routers' choices and the worst sample, judged by transformers' own forward pass."""

import json
import shutil
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from helpers import edit_json, edit_tensors
from plans import exporter_of

import hyperquant
from hyperquant.config.compose import request_from
from hyperquant.evaluate import fidelity
from hyperquant.planning.advice import override_for_sinks
from hyperquant.report.wording import headline, tone
from hyperquant.runtime.trace import Trace
from hyperquant.text.openers import openers

pytestmark = pytest.mark.slow
ROWS = tiny.sentences(6, seed=7, shortest=30)


def run_on_rows(recipe, source, *words):
    Path("rows.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in ROWS))
    words = ["recipe.evaluation.text=rows.jsonl", "allow_emulated=true", *words]
    return hyperquant.run(recipe, "mi355x", model=source, overrides=words)


def without_bos(folder):
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer.update(post_processor=None))
    return folder


def test_openers_are_the_first_tokens_that_prompts_can_have(model):
    with_bos = tiny.make_tokenizer()
    bare = transformers.AutoTokenizer.from_pretrained(without_bos(shutil.copytree(model(), Path("bare"))))
    of_chats = bare.encode(bare.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False))[0]
    samples = [bare.encode(row) for row in ROWS]
    assert set(openers(samples, with_bos, 256)) == {of_chats, with_bos.bos_token_id}
    of_words = {bare.encode(word)[0] for word in " ".join(ROWS).split()}
    assert set(openers(samples, bare, 512)) == {of_chats, *of_words, *chain(*samples)} > {of_chats, *of_words}
    few = openers(samples, bare, 8)
    assert set(few[1:4]) <= of_words
    assert {token for token, _ in Counter(chain(*samples)).most_common(4)} <= set(few)
    assert openers(samples, bare, 1) == [of_chats]


@pytest.mark.parametrize(("size", "lost"), [(51, 0), (49, 1), (torch.nan, 1), (torch.inf, 1)])
def test_a_sink_is_lost_if_it_halves_or_overflows(size, lost):
    source, export = (Trace([7], [torch.ones(1), torch.tensor([float(it)])]) for it in (100, size))
    assert fidelity.sinks(source, export, []).lost == lost


def plant_sinks(folder, fragile, sturdy):
    """The first MLP makes a sink of these tokens, from a channel that 4 bits round to zero in the fragile ones."""

    def plant(tensors):
        embedding, block = tensors["model.embed_tokens.weight"], "model.layers.0"
        embedding[:, :2] = 0
        embedding[fragile, 0], embedding[sturdy, 0] = 0.02, 0.3
        embedding[fragile, 1] = 1
        tensors[f"{block}.self_attn.o_proj.weight"].zero_()
        tensors[f"{block}.post_attention_layernorm.weight"].fill_(1)
        for name in ("gate", "up"):
            weight = tensors[f"{block}.mlp.{name}_proj.weight"]
            weight[0], weight[0, 0] = 0, 16
        down = tensors[f"{block}.mlp.down_proj.weight"]
        down[:, 0], down[5, 0] = 0, 64

    edit_tensors(folder, plant)


@pytest.mark.parametrize("in_chats", [False, True])
def test_lost_sinks_lead_the_headline_and_the_advice_mends_them(in_chats, model):
    source = without_bos(shutil.copytree(model(), Path("source").resolve()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    of_chats, *others = openers([tokenizer.encode(row) for row in ROWS], tokenizer, 512)
    plant_sinks(source, fragile=[of_chats if in_chats else others[0], others[1]], sturdy=others[2:5])

    result = run_on_rows("mxfp4", source)
    sinks = result.fidelity.sinks
    assert (sinks.tried, sinks.formed, sinks.lost, sinks.lost_in_most_prompts) == (len(others) + 1, 5, 2, in_chats)
    assert headline(result).startswith("The attention sink")
    assert ("most prompts" in headline(result)) == in_chats
    assert tone(result) != "good"
    assert "Sinks lost" in Path(result.run_folder, "report.html").read_text()

    mended = run_on_rows("mxfp4", source, "recipe.scheme=mxfp4_weight_only")
    assert (mended.fidelity.sinks.formed, mended.fidelity.sinks.lost) == (5, 0)
    assert "sink" not in headline(mended)


@pytest.mark.parametrize(
    ("words", "override"),
    [
        ("recipe=mxfp4_moe gpu=mi355x", "recipe.scheme=mxfp4_weight_only"),
        ("recipe=mxfp4_moe gpu=mi355x engine=sglang", None),
        ("recipe=mxfp4 gpu=mi355x", None),
        ("recipe=mxfp4_moe gpu=h100", None),
        ("recipe=mxfp4_moe_tuned gpu=mi355x", None),
        ("recipe=fp8 gpu=mi355x", None),
    ],
)
def test_wider_activations_are_advised_only_where_they_have_a_kernel(words, override):
    assert override_for_sinks(request_from(words.split())) == override


def test_rerouting_and_the_worst_sample_are_those_of_whole_models(tmp_path):
    source = tiny.save_model(tmp_path / "source", "qwen3_moe", dtype=torch.float32)
    result = run_on_rows("mxfp4", source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    models = [transformers.AutoModelForCausalLM.from_pretrained(source)]
    models.append(exporter_of(result).whole_model(Path(result.model_path)))

    chosen, log_probabilities = [], []
    for whole in models:
        by_block = [[] for _ in whole.model.layers]
        for block, seen in zip(whole.model.layers, by_block, strict=True):
            block.mlp.gate.register_forward_hook(lambda _gate, _args, out, seen=seen: seen.extend(out[2].tolist()))
        with torch.no_grad():
            logits = [whole(torch.tensor([tokenizer.encode(row)])).logits[0, :-1] for row in ROWS]
        log_probabilities.append([each.log_softmax(-1) for each in logits])
        chosen.append(by_block)

    for block, ours, theirs in zip(result.fidelity.rerouted, *chosen, strict=True):
        missed = sum(len(set(one) - set(other)) for one, other in zip(ours, theirs, strict=True))
        assert block.share == pytest.approx(missed / sum(map(len, ours)), abs=0.005)
        assert block.share > 0
    kl = [float((one.exp() * (one - other)).sum(-1).mean()) for one, other in zip(*log_probabilities, strict=True)]
    assert result.fidelity.worst_sample.kl == pytest.approx(max(kl), rel=0.02)
    assert result.fidelity.worst_sample.sample == f"row {kl.index(max(kl)) + 1}"
    assert "Other experts chosen, by block" in Path(result.run_folder, "report.html").read_text()


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_source_from_the_cache_gives_the_same_figures(model_type, model):
    first = run_on_rows("mxfp4", model(model_type), "output_dir=first")
    assert run_on_rows("mxfp4", model(model_type), "output_dir=second").fidelity == first.fidelity
    assert bool(first.fidelity.rerouted) == (model_type == "qwen3_moe")
