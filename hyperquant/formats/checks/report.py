"""Puts the shared checks together: for a job's own export, and for `hyperquant verify`."""

from collections.abc import Iterable, Iterator
from fnmatch import filter as matching

import torch

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine, Gpu, name_of
from hyperquant.core.errors import Problem, some
from hyperquant.core.log import libraries_kept_quiet
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.checks.structure import check_structure, misread_layers
from hyperquant.formats.checks.values import check_values, unshared_scales
from hyperquant.formats.findings import RUNS_AS_THE_SOURCE, CheckReport, Verification
from hyperquant.formats.kept_files import check_config, check_files
from hyperquant.model.engine_names import family_facts, reads_kv_scales, with_family_rules
from hyperquant.planning import matrix, rules
from hyperquant.planning.plan import Plan
from hyperquant.runtime.devices import choose_devices

_NEED_A_SOURCE = (
    "that no tensor is lost, beyond what the index and the config show",
    "that the tokenizer, the generation config and the config are the source's",
    "that excluded tensors are unchanged",
    "that quantized weights are near the source's",
    RUNS_AS_THE_SOURCE,
)


def verify_contents(contents: ExportContents, device: torch.device | None = None) -> Verification:
    """Checks the export's files, config, tensor layout and values.

    The weights are decoded on `device`, or else on a GPU if there is one.
    """
    of_files = Verification(tuple(_file_faults(contents)), {})
    return of_files + check_values(contents, device or choose_devices("auto").first)


def plan_faults(contents: ExportContents, damage: Iterable[Problem], plan: Plan) -> list[Problem]:
    """Adds to the `damage` of a job's export the faults in its files and headers, and how it departs from the plan."""
    faults = [*damage, *_file_faults(contents), *_departures_from_plan(contents, plan)]
    engine = plan.request.loader
    if engine.fuses_layers and not faults:
        faults += misread_layers(contents, engine)
        # What a release has, the engine takes as it does from the release.
        faults += unshared_scales(contents, engine, but_not=plan.selection.kept)
    return faults


def check_report(
    contents: ExportContents, damage: Iterable[Problem], engine: Engine, tp: int, gpu: Gpu | None
) -> CheckReport:
    """Adds to a checkpoint's `damage` all other faults, and the rules of `engine` on `tp` GPUs that it breaks.

    The checks that need a source or a `gpu` are listed as not checked when that is None.
    """
    faults = [*damage, *verify_contents(contents).faults, *contents.loading_faults(engine)]
    skipped = _skipped_checks(contents, engine, gpu)
    if contents.source and faults:
        skipped.append(f"{RUNS_AS_THE_SOURCE}, since it has the faults above")
    elif contents.source:
        # Only this check needs transformers, and Quark with its compiler.
        with libraries_kept_quiet():
            from hyperquant.formats.checks.forward import check_forward_pass

            faults, not_run = check_forward_pass(contents)
        skipped += not_run
    faults += _engine_faults(contents, engine, tp, gpu)
    return CheckReport(not faults, tuple(faults), tuple(skipped), len(contents.quantized))


def _file_faults(contents: ExportContents) -> Iterator[Problem]:
    """Yields the faults in the export's files, config and tensor layout, and the format's own. No weights are read."""
    yield from check_files(contents.export, contents.source, contents.is_ours)
    if contents.source:
        # A rotated or quantized head no longer equals the embedding.
        own_head = contents.declared.rotated or any(it.source and it.source.role == "head" for it in contents.quantized)
        yield from check_config(contents.export, contents.source, contents.is_ours, own_head)
    yield from check_structure(contents)
    yield from contents.own_faults()


def _departures_from_plan(contents: ExportContents, plan: Plan) -> Iterator[Problem]:
    planned = {layer.name: catalog.schemes()[name] for layer, name in plan.selection.stored.items()}
    written = {layer.name: layer.scheme for layer in contents.quantized}
    for name in sorted(planned.keys() | written.keys()):
        if planned.get(name) != written.get(name):
            yield Problem(name, "It was not quantized as the recipe asks.", "Please report this.")
    for name in sorted({layer.name for layer in plan.rotated_inputs} ^ contents.rotated_inputs):
        yield Problem(name, "Its input is not rotated as the plan says.", "Please report this.")
    if contents.declared.has_kv_cache != bool(plan.selection.kv_layers):
        yield Problem("config.json", "Its KV cache is not as the recipe asks.", "Please report this.")


def _skipped_checks(contents: ExportContents, engine: Engine, gpu: Gpu | None) -> list[str]:
    skipped = []
    if contents.source is None:
        skipped += [f"{check} (needs --source)" for check in _NEED_A_SOURCE]
    elif contents.declared.rotated:
        skipped.append("that weights are near the source's, since an algorithm rotated them")
    elif contents.declared.rescaled:
        skipped.append("the size of each row and column of weights, since an algorithm rescaled them")

    unknown = [layer.name for layer in contents.quantized if layer.scheme is None]
    if unknown:
        skipped.append(f"the layout and weights of {some(unknown, 1)}, whose format is not one of ours")
    unnamed = [layer.name for layer in contents.quantized if name_of(layer.scheme) is None]
    if unnamed:
        skipped.append(f"that {engine.title} loads and runs {some(unnamed, 1)}, since we have no rules for that scheme")
    if gpu is None:
        skipped.append(f"that {engine.title} runs these schemes on your GPU (needs --gpu)")
    return skipped


def _engine_faults(contents: ExportContents, engine: Engine, tp: int, gpu: Gpu | None) -> Iterator[Problem]:
    export = contents.export
    layers, selection = contents.declared_selection
    main_scheme = name_of(contents.declared.main_scheme)
    for problem in rules.check(rules.Subject(export, layers, selection, engine, tp, main_scheme)):
        yield Problem(engine.title, problem.message, f"Quantize it again: {problem.fix}")
    # The rules see a cache only through its k and v layers, which latent attention lacks.
    if contents.declared.has_kv_cache and not selection.kv_layers and not reads_kv_scales(export, engine):
        message = f"{engine.title} does not read KV-cache scales for {export.model_type}."
        yield Problem(engine.title, message, "Quantize it again: Set recipe.kv_cache=null.")
    if engine.fuses_layers:
        yield from misread_layers(contents, engine)
        yield from unshared_scales(contents, engine)

    for pattern in family_facts(export, engine).rejected_tensors:
        rejected = matching(export.tensors, pattern)
        if rejected:
            message = f"{engine.title}'s loader for {export.model_type} does not know this name."
            fix = "Quantize it again with hyperquant, which writes the loader's names."
            yield Problem(some(rejected, 2), message, fix)

    if gpu is None:
        return
    used = {
        f"{scheme} in {kind} layers": matrix.rule_for(with_family_rules(engine, export), gpu, scheme, kind)
        for scheme, kind in sorted(selection.used_schemes)
    }
    if selection.kv_layers:
        used["An FP8 KV cache"] = matrix.first_match(engine.kv_cache, gpu)
    if selection.q_layers:
        used["FP8 attention"] = matrix.first_match(engine.attention, gpu)
    for feature, rule in used.items():
        if not matrix.runs_well(rule):
            message = f"{feature} is {rule.support} on {gpu.name}: {rule.why}."
            yield Problem(engine.title, message, f"See what runs there with `hyperquant plan gpu={gpu.name} model=…`.")
