"""Overrides, plans and exporters that the tests of several layers share."""

import json
from pathlib import Path
from types import SimpleNamespace

import transformers

from hyperquant.config.compose import request_from
from hyperquant.core.console import console
from hyperquant.core.progress import Progress
from hyperquant.evaluate.fidelity import compare_logits
from hyperquant.formats import format_named
from hyperquant.jobs.planner import judge
from hyperquant.jobs.saved_recipe import SavedRecipe
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.devices import choose_devices
from hyperquant.runtime.reload import Decoder, Reloaded
from hyperquant.runtime.stream import ActivationPeak

FOUR_BIT = ("recipe.scheme=int4_wo_32", "recipe.kv_cache=null")
EIGHT_BIT = ("recipe.scheme=ptpc_int8", "recipe.kv_cache=null")


def plan_of(source, *words):
    """Returns the plan of a job that must not be refused."""
    verdict = judge(request_from(["gpu=mi355x", f"model={source}", "recipe.device=cpu", *words]))
    assert verdict.reasons == []
    return verdict.plan


def search_plan_of(source, *words):
    """Returns the plan of recipe=auto, whose size is that of the smallest choice."""
    return plan_of(source, "recipe=auto", *words)


def exporter_for(plan):
    """Returns what writes, verifies and runs this plan's export."""
    export_format = format_named(plan.recipe.format.name)
    context = JobContext(plan, Progress(console()), Path(), export_format.run_source)
    context.fetch_source()
    return export_format.exporter(context, context.plan)


def exporter_of(result):
    """Returns the exporter that wrote a finished run's model."""
    words = [f"recipe={result.run_folder}/recipe.yaml", f"engine={result.engine}", "allow_emulated=true"]
    words.append(f"gpu={result.gpu}")
    return exporter_for(plan_of(SavedRecipe.read(Path(result.run_folder)).recipe.model, *words))


def export_logits(result, sample):
    """Returns what a finished run's model predicts, as hyperquant runs it."""
    return next(exporter_of(result).logits(Path(result.model_path), [sample], lambda: None))


def reloaded_source(source):
    """Returns the unquantized model in this folder, to be run block by block."""
    plan = plan_of(source, "recipe=ptpc_fp8", "recipe.kv_cache=null")
    return Reloaded.of(
        plan.source, Decoder(), plan, SimpleNamespace(devices=choose_devices("cpu"), peak=ActivationPeak())
    )


def source_logits(source, sample):
    """Returns what the model in this folder predicts, as hyperquant runs it."""
    return next(reloaded_source(source).logits([sample], lambda: None))


def kl_on(samples, result, source):
    """Returns a finished run's KL on these samples, which a job would refuse to measure if it calibrated on them."""
    export = exporter_of(result).logits(Path(result.model_path), samples, lambda: None)
    return compare_logits(samples, reloaded_source(source).logits(samples, lambda: None), export).kl.mean()


def calibration_samples(source, text):
    """Returns the token ids of the `text` fixture's calibration rows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    rows = Path(text[0].partition("=")[2]).read_text().splitlines()
    return [tokenizer.encode(json.loads(row)["text"]) for row in rows]
