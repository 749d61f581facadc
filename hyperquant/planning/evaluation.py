"""What is wrong with the evaluation that a request asks for, and what its tasks need."""

from collections.abc import Iterator
from pathlib import Path

from hyperquant.config.schema import Evaluation, Request
from hyperquant.core.errors import Problem
from hyperquant.core.locations import absolute
from hyperquant.planning.fit import kv_cache_of
from hyperquant.planning.plan import Plan, with_recipe

PERPLEXITY_WINDOW = 2048
POSITIONS_AT_ONCE = 1024
"""How many of a sample's positions have their logits in memory while fidelity is measured."""

_LARGEST_BATCH = 64
_TOKENS_IN_A_PROMPT = 1024
_USABLE_SHARE = 0.9

# A token costs four passes when it is traced and two in fidelity, so this share adds about a tenth to that stage.
_SHARE_TRACED = 1 / 32
_FEWEST_TRACED = 128
# On a GPU, or after an algorithm that takes far longer, more tokens are not felt.
_FEWEST_TRACED_WHERE_CHEAP = 512
_MOST_TRACED = 1024
# Up to this size, importing the libraries takes far longer than tracing the loss does.
_PARAMETERS_TRACED_AT_NO_COST = 200_000_000


def evaluation_mistakes(request: Request) -> Iterator[Problem]:
    """Yields a problem for each text, file or folder that the request's evaluation needs and lacks."""
    options = request.recipe.evaluation
    if options.max_kl is not None and options.text is None:
        yield Problem("recipe.evaluation.max_kl", "There is no text to measure it on.", "Set recipe.evaluation.text.")
    if not options.tasks:
        fix = "Name a task in recipe.evaluation.tasks, or gate on fidelity with recipe.evaluation.max_kl."
        for key in _idle_gates(request):
            yield Problem(f"recipe.evaluation.{key}", "It is a gate on tasks, and there is none to judge.", fix)
    if request.task_dir and not absolute(request.task_dir).is_dir():
        message = f"There is no folder {absolute(request.task_dir)}."
        yield Problem("task_dir", message, "Name the folder of the task's YAML.")
    if options.perplexity not in (None, "wikitext") and not Path(options.perplexity).is_file():
        message = f"There is no file {options.perplexity}."
        yield Problem("recipe.evaluation.perplexity", message, "Use wikitext or a .txt file.")


def _idle_gates(request: Request) -> list[str]:
    """The gates that are asked for. A stored recipe spells out the default max_gap, so that asks for none."""
    options = request.recipe.evaluation
    typed = {key.removeprefix("recipe.evaluation.") for key in request.overridden}
    asked = [key for key, is_on in (("max_gap", options.max_gap is not None), ("strict", options.strict)) if is_on]
    # Whoever leaves a recipe's tasks out leaves its gate out with them.
    if request.is_made or "tasks" in typed:
        return [key for key in asked if key in typed]
    return [key for key in asked if key in typed or getattr(options, key) != getattr(Evaluation(), key)]


def without_idle_gates(request: Request) -> Request:
    """If the command leaves a recipe's tasks out, their gates go too, or they would refuse the run's own recipe."""
    options = request.recipe.evaluation
    if options.tasks or request.is_made or "recipe.evaluation.tasks" not in request.overridden:
        return request
    ungated = options.model_copy(update={"max_gap": Evaluation().max_gap, "strict": False})
    return with_recipe(request, evaluation=ungated)


def text_mistakes(plan: Plan) -> Iterator[Problem]:
    """Yields a problem for each text whose samples would outrun the model's context, or that would mislead."""
    context = plan.source.longest_input
    recipe = plan.recipe
    lengths = {}
    if plan.needs_calibration:
        lengths["calibration.seq_len"] = recipe.calibration.seq_len
    if recipe.evaluation.text:
        lengths["evaluation.seq_len"] = recipe.evaluation.seq_len
    if recipe.evaluation.perplexity:
        lengths["evaluation.perplexity"] = PERPLEXITY_WINDOW
    for key, length in lengths.items():
        if context and length > context:
            message = f"It needs {length:,} tokens at once, and the model takes {context:,} tokens at most."
            yield Problem(f"recipe.{key}", message, "Lower it." if key.endswith("seq_len") else "Set it to null.")
    if plan.needs_calibration and recipe.evaluation.perplexity == recipe.calibration.dataset != "wikitext":
        message = "It is the calibration text, so the perplexity would look better than it is."
        yield Problem("recipe.evaluation.perplexity", message, "Name another text.")


def backend_mistakes(request: Request, is_made: bool) -> list[Problem]:
    """Returns the problems with the request's evaluation backend and server URLs.

    `is_made` says whether the export exists already, since only then can a server be running it.
    """
    options = request.recipe.evaluation
    key = "recipe.evaluation.backend"
    if options.backend == "server":
        if (options.tasks or options.answers) and not (is_made and request.source_url and request.export_url):
            fix = "Make the model first, serve it, then use `hyperquant evaluate RUN source_url=… export_url=…`."
            return [Problem(key, "It needs running servers for the source and the export.", fix)]
    elif request.export_url and not is_made and not request.bench.enabled:
        fix = "Make the model first, serve it, then use `hyperquant evaluate RUN export_url=…`."
        return [Problem("export_url", "No server can hold an export that is not made yet.", fix)]
    elif request.source_url and not (request.bench.enabled or (options.answers and request.export_url)):
        return [Problem(key, "A server's URL is given, but would not be used.", f"Set {key}=server.")]
    return []


def is_meant_for_chat(task: str) -> bool:
    """Whether a task's prompts are a user's words, which a model follows only inside its chat template."""
    return "ifeval" in task.lower()


def scan_bytes(plan: Plan) -> int:
    """What transformers' own Mamba scan holds for each token, in FP32. Mamba's kernels, if installed, take less."""
    if not plan.anatomy.blocks_with_state:
        return 0
    source = plan.source
    channels = (source.setting("mamba_expand", "expand") or 2) * source.size("hidden_size")
    states = source.size("mamba_d_state", "ssm_state_size", "state_size")
    chunk = source.setting("mamba_chunk_size", "chunk_size")
    heads = source.setting("mamba_n_heads", "mamba_num_heads", "num_heads")
    if chunk and heads:
        # Mamba 2 has a state and a row of the chunk's scores for each head, and not for each channel.
        return int(4 * (3 * heads * (chunk + states) + 7 * channels))
    return int(4 * 3 * channels * states)


def prompt_bytes(plan: Plan) -> int:
    """Estimates the memory that each prompt in a batch of tasks takes in transformers."""
    source = plan.source
    # A token's logits and their logarithms, and about 16 hidden states.
    for_a_token = 2 * 2 * source.size("vocab_size") + 16 * 2 * source.size("hidden_size") + scan_bytes(plan)
    kv_cache = kv_cache_of(source, plan.anatomy, tp=1, in_fp8=False)
    # The answer may be as long as the prompt.
    return int(for_a_token * _TOKENS_IN_A_PROMPT + kv_cache.bytes_at(2 * _TOKENS_IN_A_PROMPT))


def task_batch_size(plan: Plan, gpu_bytes: int, gpus: int) -> int:
    """The largest power of two, up to 64, of prompts that should fit on each GPU beside its share of the weights."""
    room = gpu_bytes * _USABLE_SHARE - plan.source.tensor_bytes / gpus
    size = _LARGEST_BATCH
    while size > 1 and size * prompt_bytes(plan) > room:
        size //= 2
    return size


def is_cheap_to_trace(plan: Plan) -> bool:
    """Whether tracing the loss, which reads the weights several times more, adds under a quarter to the plan's job."""
    return plan.learns_from_text or bool(plan.choices) or plan.source.parameters <= _PARAMETERS_TRACED_AT_NO_COST


def tokens_to_trace(plan: Plan, text_tokens: int, on_gpu: bool) -> int:
    """On how many of the fidelity text's tokens the loss is traced to its layers. They are one batch."""
    fewest = _FEWEST_TRACED_WHERE_CHEAP if on_gpu or plan.learns_from_text else _FEWEST_TRACED
    return min(max(int(_SHARE_TRACED * text_tokens), fewest), _MOST_TRACED, text_tokens)
