"""KL divergence, top-1 agreement and perplexity."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from plain_quark import reload_with_quark

from hyperquant.runtime.cpu_products import fast_cpu_linear


def test_fidelity_is_what_the_two_whole_models_give(quantized, model, text):
    result = quantized("mistral", "recipe.evaluation.samples=1", "recipe.kv_cache=null")
    document = json.loads(Path(text[2].partition("=")[2]).read_text().splitlines()[0])["text"]
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(model("mistral")).encode(document)])
    models = (
        transformers.AutoModelForCausalLM.from_pretrained(model("mistral")),
        reload_with_quark(result.model_path),
    )
    with fast_cpu_linear(), torch.no_grad():
        source, export = (whole(ids, labels=ids) for whole in models)
    p, q = (torch.distributions.Categorical(logits=out.logits[0, :-1].double()) for out in (source, export))
    assert result.fidelity.kl == pytest.approx(float(torch.distributions.kl_divergence(p, q).mean()), rel=1e-3)
    assert result.fidelity.top1 == pytest.approx(float((p.mode == q.mode).double().mean()))
    assert result.fidelity.source_perplexity == pytest.approx(float(source.loss.exp()), rel=1e-4)
    assert result.fidelity.export_perplexity == pytest.approx(float(export.loss.exp()), rel=1e-4)
