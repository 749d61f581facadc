"""Judges a request, and its words for layers, against one model: a plan, or every reason against it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from hyperquant.config import catalog, gpu_profiles
from hyperquant.config.catalog import Engine
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.core.units import in_gib
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.architecture import code_problems
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.family import family_of
from hyperquant.model.locate import is_hub_id
from hyperquant.model.names import as_pattern
from hyperquant.model.soundness import warnings_about
from hyperquant.planning import algorithms, goal, matrix, online_rotation, unrunnable
from hyperquant.planning.adapters import adapter_mistakes
from hyperquant.planning.evaluation import evaluation_mistakes, text_mistakes, without_idle_gates
from hyperquant.planning.formats import engine_refusals, model_mistakes, recipe_mistakes
from hyperquant.planning.kv_scales import as_the_engine_caches, without_unread_kv_scales
from hyperquant.planning.narrow_layers import without_narrow_layers
from hyperquant.planning.patterns import EXPRESSION, ROLE_WORDS, Names
from hyperquant.planning.plan import Formats, Plan, with_recipe
from hyperquant.planning.released import with_kept_layers
from hyperquant.planning.selection import Selection, without_idle_patterns
from hyperquant.planning.source import ONLY_A_CONFIG, OpenModel, OpenModels, as_found, size_warnings
from hyperquant.text.sources import resolve_text

_SHORTEST_USEFUL_CONTEXT = 1024


@dataclass
class Verdict:
    """What planning found. There may be a plan even where there are reasons against it."""

    mistakes: list[Problem] = field(default_factory=list)
    """What is wrong with the request, wherever it is to be served."""
    refusals: list[Problem] = field(default_factory=list)
    """Why it would not run on this GPU and engine; on_unsupported=skip passes over these."""
    warnings: list[str] = field(default_factory=list)
    plan: Plan | None = None

    @property
    def reasons(self) -> list[Problem]:
        return self.mistakes + self.refusals


def judge(request: Request, formats: Formats, models: OpenModels) -> Verdict:
    """Opens the request's model among `models`, with no weights read, and gathers all that speaks against the job."""
    recipe, mistakes = resolve_text(request.recipe)
    request = request.model_copy(update={"recipe": recipe})
    verdict = Verdict(list(mistakes))
    if not request.checkpoint:
        verdict.warnings += gpu_profiles.warnings_about(request.gpu)
        verdict.mistakes += algorithms.check_combination(recipe)
    verdict.mistakes += evaluation_mistakes(request)
    try:
        if request.checkpoint:
            _judge_source_alone(request, models.open(request, formats), verdict)
        elif recipe.goal:
            request = goal.prepared(without_idle_gates(request))
            _judge_goal(request, models.open(request, formats), verdict)
        elif unwritable := list(recipe_mistakes(recipe)):
            verdict.mistakes += unwritable
        else:
            verdict.refusals = refusals_for_any_model(request)
            # A skip that no model could change needs no word from the hub.
            if not (verdict.refusals and request.on_unsupported == "skip" and is_hub_id(recipe.model or "")):
                _judge_recipe(without_idle_gates(request), models.open(request, formats), verdict)
    except RequestError as error:
        verdict.mistakes += error.problems
    return verdict


def judge_variant(request: Request, plan: Plan) -> Verdict:
    """Judges another resolved request for the model that `plan` has open."""
    verdict = Verdict()
    _judge_model(request, OpenModel(plan.source, plan.anatomy, plan.formats), verdict)
    return verdict


def refusals_for_any_model(request: Request) -> list[Problem]:
    """Why the request's scheme would not run in dense layers, which every model has."""
    if request.recipe.scheme is None:
        return []
    return _judge_support(request, request.loader, {(request.recipe.scheme, "dense")})[0]


def _judge_support(request: Request, engine: Engine, used: matrix.Used) -> tuple[list[Problem], list[str]]:
    of_schemes, warnings = matrix.judge(request, engine, used)
    of_format = engine_refusals(request)
    # Where the recipe has not asked for a format, the matrix speaks first, since it says what runs instead.
    if request.recipe.format == catalog.default_format():
        return of_schemes or of_format, warnings
    return of_format or of_schemes, warnings


def _judge_source_alone(request: Request, model: OpenModel, verdict: Verdict) -> None:
    """The plan quantizes nothing, since the request's checkpoint is quantized already."""
    verdict.plan = model.plan(with_recipe(request, **as_found(model.source)), Selection({}))
    verdict.mistakes += code_problems(model.source, request.trust_remote_code)
    verdict.mistakes += adapter_mistakes(request, model.source)
    verdict.mistakes += text_mistakes(verdict.plan)
    if not verdict.plan.can_run or model.source.file_format:
        fix = "Name a source in safetensors that transformers can run."
        verdict.mistakes.append(unrunnable.needs_a_model("--source", model.source, fix))


def _judge_recipe(request: Request, model: OpenModel, verdict: Verdict) -> None:
    """A request that gives a `concurrency`, and no number of GPUs, gets the layout that serves it on the fewest."""
    verdict.warnings += _check_words(request, model.names)
    if request.concurrency and not request.names_its_gpus:
        fewest = _resolve(request, model, Verdict()).serving.fewest_gpus
        if fewest:
            request = request.model_copy(update={"tp": fewest.tp, "dp": fewest.dp})
    _judge_model(request, model, verdict)


def _judge_goal(request: Request, model: OpenModel, verdict: Verdict) -> None:
    """If the smallest choice passes, there is something to search among."""
    verdict.warnings += _check_words(request, model.names)
    choices, verdict.refusals = goal.choices_for(request, model)
    if choices is None:
        return
    smallest = choices.recipe(request.recipe, choices.smallest)
    verdict.mistakes += recipe_mistakes(smallest)
    plan = _judge_model(request.model_copy(update={"recipe": smallest}), model, verdict)

    # Each trial leaves out the online rotation for itself, since that depends on the schemes.
    for_trials, _ = algorithms.without_optional(request.recipe, model.source, model.anatomy)
    request = with_recipe(request, algorithm=for_trials.algorithm, **as_found(model.source))
    verdict.plan = replace(plan, choices=replace(choices, request=request))


def _judge_model(request: Request, model: OpenModel, verdict: Verdict) -> Plan:
    source = model.source
    verdict.mistakes += code_problems(source, request.trust_remote_code)
    verdict.mistakes += adapter_mistakes(request, source)
    if source.files:
        verdict.warnings += warnings_about(source)
    elif not request.params:
        verdict.warnings.append(ONLY_A_CONFIG)
    verdict.warnings += _guess_warnings(source, model.anatomy)

    plan = _resolve(request, model, verdict)
    verdict.warnings += unrunnable.warnings(plan)
    verdict.mistakes += unrunnable.mistakes(plan)
    refusals, warnings = _judge_support(plan.request, plan.loader, plan.condensed.selection.used_schemes)
    verdict.refusals = refusals + plan.broken_rules
    verdict.warnings += warnings
    if plan.rotates_inputs:
        plan = _judge_online_rotation(plan, verdict)
    plan = _judge_fit(plan, verdict)
    verdict.mistakes += model_mistakes(plan)
    verdict.mistakes += text_mistakes(plan)
    verdict.warnings += plan.format_rules.warnings(plan.condensed)
    verdict.warnings += size_warnings(plan)
    if plan.worker_count < (request.workers or 1):
        verdict.warnings.append(f"Workers cannot share {plan.unshared_part}, so one of them does the whole job.")
    verdict.plan = plan
    return plan


def _resolve(request: Request, model: OpenModel, verdict: Verdict) -> Plan:
    """Gives the plan, whose recipe is without all that does not apply to this model. The verdict says what that is."""
    source, anatomy = model.source, model.anatomy
    recipe, warnings = algorithms.without_optional(request.recipe, source, anatomy)
    verdict.warnings += warnings
    verdict.warnings += algorithms.model_warnings(recipe, anatomy)
    recipe, idle = without_idle_patterns(recipe.model_copy(update=as_found(source)), model.names)
    request, warnings = without_unread_kv_scales(request.model_copy(update={"recipe": recipe}), source, anatomy)
    verdict.warnings += warnings
    for key, pattern in idle:
        problem = Problem(key, f"'{pattern}' matches no layer of the model.", model.names.hint(pattern))
        # A recipe that was written for another model may well name layers that this one lacks.
        # So may any regular expression, as in llm-compressor.
        is_typed = any(name.startswith(key) for name in request.overridden)
        if request.params or (request.model_replaced and not is_typed) or pattern.startswith(EXPRESSION):
            verdict.warnings.append(str(problem))
        else:
            verdict.mistakes.append(problem)
    request, warnings = without_narrow_layers(request, model)
    verdict.warnings += warnings

    selection, mistakes = model.select(request.recipe)
    verdict.mistakes += mistakes
    verdict.mistakes += algorithms.check_model(request.recipe, source, anatomy)
    selection = as_the_engine_caches(selection, request.recipe, anatomy, request.loader)
    plan, warnings = with_kept_layers(model.plan(request, selection))
    verdict.warnings += warnings
    return plan


def _judge_online_rotation(plan: Plan, verdict: Verdict) -> Plan:
    """Gives the plan, without an algorithm that rotates inputs if the engine would load no layer with it."""
    kept = []
    for name, declaration in zip(plan.recipe.algorithm, plan.algorithms, strict=True):
        if declaration.rotates_inputs:
            verdict.warnings += online_rotation.notes(name, plan.request, plan.selection.schemes, plan.rotated_inputs)
        if plan.rotated_inputs or not declaration.rotates_inputs:
            kept.append(name)
    return replace(plan, request=with_recipe(plan.request, algorithm=tuple(kept)))


def _guess_warnings(source: Checkpoint, anatomy: Anatomy) -> list[str]:
    # A format that reads a file names its layers itself.
    if source.file_format:
        return []
    no_file = f"hyperquant has no family file for the model type {source.model_type}"
    if anatomy.family is None:
        unknown = no_file
    elif anatomy.guessed_layers:
        patterns = dict.fromkeys(as_pattern(layer.name) for layer in anatomy.guessed_layers)
        unknown = f"The family file of {anatomy.family.title} does not list {some(patterns)}"
    elif family_of(source.model_type) is None:
        return [f"{no_file}, only for its language model, so no engine was checked with it."]
    else:
        return []
    return [
        f"{unknown}, so the layers' roles are guessed from their names, and no engine was checked with them. "
        "`hyperquant plan` lists what is quantized."
    ]


def _judge_fit(plan: Plan, verdict: Verdict) -> Plan:
    """Gives the plan, with a shorter context if the model's own does not fit and the user named none."""
    request = plan.request
    verdict.mistakes += plan.serving.mistakes()
    fit = plan.fit
    if request.concurrency and fit.sequences and fit.sequences < request.concurrency:
        held = f"{fit.sequences:,} of the {request.concurrency:,} sequences of {fit.context:,} tokens"
        verdict.warnings.append(f"This server holds only {held}.")
    if fit.fits is not False:
        return plan

    assert fit.longest_context is not None
    where = f"{request.tp * request.dp} x {request.gpu.name}"
    usable = fit.longest_context // _SHORTEST_USEFUL_CONTEXT * _SHORTEST_USEFUL_CONTEXT
    if usable and not request.context:
        verdict.warnings.append(f"On {where}, about {usable:,} of the model's {fit.context:,} tokens of context fit.")
        return replace(plan, request=request.model_copy(update={"context": usable}))

    fixes = []
    lightest_load = {"context": request.context or _SHORTEST_USEFUL_CONTEXT, "concurrency": None}
    if enough := replace(plan.serving, request=request.model_copy(update=lightest_load)).fewest_gpus:
        counts = {"tp": enough.tp, "dp": enough.dp}
        fixes.append(" ".join(f"{key}={count}" for key, count in counts.items() if count != getattr(request, key)))
    if usable:
        fixes.append(f"context={usable}")
    fixes.append("a scheme with fewer bits")
    message = (
        f"It does not fit {where}: each has {in_gib(fit.memory_bytes)}, and {in_gib(fit.weights_bytes)} of "
        f"weights leave room for {fit.longest_context:,} tokens of context."
    )
    verdict.refusals.append(Problem("tp", message, f"Use {', or '.join(fixes)}."))
    return plan


def _check_words(request: Request, names: Names) -> list[str]:
    """Returns the warnings on the request's words for layers, or raises RequestError if one has nothing to quantize."""
    if not request.quantize:
        return []
    recipe = request.recipe
    to_quantize = {*recipe.include_layers, *recipe.layers} - set(recipe.exclude_layers)
    warnings = []
    for word, patterns in request.layer_words.items():
        # Only a role can be lacking. A pattern that matches nothing is refused like any other.
        is_lacking = bool(patterns) and all(it in ROLE_WORDS and not names.find(it) for it in patterns)
        meant = names.find_all(patterns)
        stays_as_it_is = bool(meant) and all(layer.function.never_quantized for layer in meant)
        if to_quantize.issuperset(patterns) and (is_lacking or stays_as_it_is):
            raise RequestError(Problem("quantize", f"This model has no {word} to quantize.", "Leave that clause out."))
        if is_lacking:
            warnings.append(f"The model has no {word}, so what the request says of them is passed over.")
    return [*warnings, *_overruled(request, names)]


def _overruled(request: Request, names: Names) -> Iterator[str]:
    """Yields a warning for each clause or pattern whose layers all get another scheme from later ones."""
    recipe = request.recipe
    in_order = list(recipe.layers.items())
    if recipe.scheme:
        in_order[:0] = [(pattern, recipe.scheme) for pattern in recipe.include_layers if pattern not in recipe.layers]
    said_as = {pattern: word for word, patterns in request.layer_words.items() for pattern in patterns}

    asked: dict[tuple[str, str], set[str]] = {}
    given: dict[str, str] = {}
    for pattern, scheme in in_order:
        layers = {layer.name for layer in names.find_all([pattern]) if layer.is_ordinary}
        asked.setdefault((said_as.get(pattern, pattern), scheme), set()).update(layers)
        given.update(dict.fromkeys(layers, scheme))
    for (word, scheme), layers in asked.items():
        instead = {given[layer] for layer in layers}
        if layers and scheme not in instead:
            yield (
                f"'{word}' in {scheme} has no effect, since what comes after it puts all of those layers in "
                f"{' or '.join(sorted(instead))}. To keep it, say it last in the request."
            )
