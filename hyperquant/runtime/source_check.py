"""Checks a source before any work: its tensors against its architecture, its tokenizer, and its values."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hyperquant.core import cache
from hyperquant.core.errors import Problem, RequestError, first_line, some
from hyperquant.core.memory import return_freed_memory
from hyperquant.core.progress import Progress
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import CONFIG
from hyperquant.model.folder import read_json
from hyperquant.model.identity import checksums
from hyperquant.model.locate import with_tokenizer
from hyperquant.model.names import as_pattern
from hyperquant.model.soundness import WRONG_CONFIG, require_readable_cards
from hyperquant.planning.plan import Plan
from hyperquant.runtime.loading import read_tokenizer
from hyperquant.runtime.reader import is_sound, read_tensors
from hyperquant.runtime.skeleton import Skeleton

_COPY_AGAIN = "Download or copy the model again. If its training diverged, take an earlier checkpoint."
# Embeddings are padded to a round size, but never by this much.
_LEAST_SHARE_OF_THE_EMBEDDING = 0.5


def check_architecture(plan: Plan, progress: Progress) -> Any:
    """Compares the source's headers and tokenizer with the model that its config builds, and returns the tokenizer.

    Raises RequestError if they disagree. No weights are read or downloaded.
    """
    source = with_tokenizer(plan.source)
    require_readable_cards(source)
    try:
        skeleton = Skeleton.of(replace(plan, source=source), torch.device("cpu"))
    except Exception as error:  # transformers raises many kinds of error for a config that it cannot take.
        message = f"transformers cannot build a model from {CONFIG}: {first_line(error)}."
        fix = "Check that the model loads in transformers. A new model type may need a newer hyperquant."
        raise RequestError(Problem("model", message, fix)) from error
    try:
        tokenizer = read_tokenizer(source, plan.request.trust_remote_code)
    except Exception as error:
        message = f"Its tokenizer cannot be loaded: {first_line(error)}."
        raise RequestError(Problem("model", message, "Copy the tokenizer's files from the original model.")) from error

    rows = source.tensors[str(plan.anatomy.embedding)].shape[0]
    problems = [*_tensor_problems(plan, skeleton), *_vocabulary_problems(tokenizer, rows)]
    if problems:
        raise RequestError(*problems)
    for warning in (*_unused_tensors(plan, skeleton), *_tokenizer_warnings(source, tokenizer, rows)):
        progress.warn(warning)
    return tokenizer


def check_values(plan: Plan, progress: Progress) -> None:
    """Reads all of the source's tensors, unless an earlier job has. Raises RequestError for values that are unsound."""
    key = [checksums(plan.source), cache.versions()]
    found = cache.cached("values", key, partial(_survey_values, plan))
    problems = []
    if found["not_finite"]:
        problems.append(
            Problem(some(found["not_finite"]), "The source holds NaN or infinite values here.", _COPY_AGAIN)
        )
    if plan.anatomy.embedding in found["all_zero"]:
        problems.append(Problem(str(plan.anatomy.embedding), "The source holds only zeros here.", _COPY_AGAIN))
    if found["head_differs"]:
        message = f"{CONFIG} ties the head to the embedding, but the weights hold a head that differs from it."
        problems.append(Problem("model", message, "Engines would ignore that head. Set tie_word_embeddings to false."))
    if problems:
        raise RequestError(*problems)
    if found["all_zero"]:
        progress.warn(f"The source holds only zeros in {some(found['all_zero'])}, as happens when a copy is damaged.")


def _tensor_problems(plan: Plan, skeleton: Skeleton) -> Iterator[Problem]:
    stored = {name: tensor.shape for name, tensor in plan.source.tensors.items()}
    for layer in plan.anatomy.layers:
        if layer.is_stacked or layer.role == "head":
            stored[layer.weight_name] = (layer.rows, layer.columns)

    missing = skeleton.parameters_without_source()
    config = skeleton.model.config
    ties_head = any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))
    if plan.anatomy.head and plan.anatomy.head_is_embedding and not ties_head:
        missing.append(plan.anatomy.head.weight_name)
    if missing:
        message = f"The model that {CONFIG} describes needs these weights, but the checkpoint does not have them."
        yield Problem(some(missing), message, WRONG_CONFIG)
    reported = set()
    for name, shape in stored.items():
        wanted = skeleton.value(name)
        if wanted is not None and wanted.shape != shape and as_pattern(name) not in reported:
            reported.add(as_pattern(name))
            yield Problem(
                name, f"It has the shape {list(shape)}, but {CONFIG} calls for {list(wanted.shape)}.", WRONG_CONFIG
            )
    unused = []
    for layer in plan.selection.schemes:
        if skeleton.value(layer.weight_name) is None:
            unused.append(layer.name)
    if unused:
        message = f"The checkpoint has these layers, but the model that {CONFIG} describes has no use for them."
        yield Problem(some(unused), message, f"{WRONG_CONFIG} To keep them as they are, exclude them.")


def _unused_tensors(plan: Plan, skeleton: Skeleton) -> Iterator[str]:
    """Older checkpoints hold buffers that the model now computes, so only weights and biases count."""
    stacks = {layer.tensor for layer in plan.anatomy.layers if layer.is_stacked}
    unused = []
    for block in plan.anatomy.blocks:
        for name in block:
            is_parameter = name.endswith((".weight", ".bias")) and len(plan.source.tensors[name].shape) <= 2
            is_unused = name not in stacks and skeleton.value(name) is None
            if is_parameter and is_unused and not skeleton.expects_no_use_for(name):
                unused.append(name)
    if unused:
        yield f"The model that {CONFIG} describes has no use for {some(unused)}, which the checkpoint holds."


def _vocabulary_problems(tokenizer: Any, rows: int) -> Iterator[Problem]:
    if tokenizer.vocab_size > rows:
        message = f"The tokenizer has {tokenizer.vocab_size:,} tokens, but the embedding has only {rows:,} rows."
        yield Problem("model", message, "Copy the tokenizer's files from the model that these weights belong to.")


def _tokenizer_warnings(source: Checkpoint, tokenizer: Any, rows: int) -> Iterator[str]:
    # mistral_common's tokenizers have no added tokens.
    added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
    beyond = [token for token, number in added.items() if number >= rows]
    if beyond:
        yield f"The embedding has no row for the tokenizer's {some(beyond)}, so a prompt with one of them will fail."
    if len(tokenizer) < _LEAST_SHARE_OF_THE_EMBEDDING * rows:
        yield f"The tokenizer has {len(tokenizer):,} tokens, and the embedding {rows:,} rows: is it another model's?"

    ends = _listed(source.setting("eos_token_id"))
    if "generation_config.json" in source.files:
        ends += _listed(read_json(source.path("generation_config.json")).get("eos_token_id"))
    if ends and tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in ends:
        yield (
            f"The tokenizer ends a text with token {tokenizer.eos_token_id}, but the configs' eos_token_id is "
            f"{ends[0]}, so a reply may not stop where it should."
        )


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, list):
        return list(value)
    return [value]


def _survey_values(plan: Plan) -> dict[str, Any]:
    source = plan.source
    anatomy = plan.anatomy
    not_finite = []
    all_zero = []
    for names in (*anatomy.blocks, anatomy.outside):
        for name, value in read_tensors(source, names).items():
            if not is_sound(value):
                not_finite.append(name)
            elif value.dim() >= 2 and value.is_floating_point() and _is_all_zero(value):
                all_zero.append(name)
        return_freed_memory()

    head_differs = False
    if source.is_tied and anatomy.head and not anatomy.head_is_embedding:
        head, embedding = anatomy.head.tensor, str(anatomy.embedding)
        values = read_tensors(source, [head, embedding])
        head_differs = not torch.equal(values[head], values[embedding].to(values[head].dtype))
    return {"not_finite": not_finite, "all_zero": all_zero, "head_differs": head_differs}


def _is_all_zero(matrix: torch.Tensor) -> bool:
    # The first row nearly always settles it.
    return not matrix[:1].any() and not matrix.any()
