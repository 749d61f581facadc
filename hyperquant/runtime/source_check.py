"""Checks a source: its headers and its tokenizer before any work, and its values as they are read."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from hyperquant.core import cache
from hyperquant.core.errors import Problem, RequestError, first_line, some
from hyperquant.core.memory import return_freed_memory
from hyperquant.core.progress import Progress
from hyperquant.model.checkpoint import Checkpoint, UnsoundSource
from hyperquant.model.files import CONFIG
from hyperquant.model.folder import read_json
from hyperquant.model.identity import cache_key
from hyperquant.model.locate import with_tokenizer
from hyperquant.model.names import as_pattern
from hyperquant.model.pieces import pieces_of
from hyperquant.model.soundness import WRONG_CONFIG, require_readable_cards
from hyperquant.planning.plan import Plan
from hyperquant.runtime.loading import read_tokenizer
from hyperquant.runtime.reader import Values, extremes_of, is_sound, read_tensors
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
    problems = list(_tensor_problems(plan, skeleton))
    if tokenizer.vocab_size > rows:
        message = f"The tokenizer has {tokenizer.vocab_size:,} tokens, but the embedding has only {rows:,} rows."
        fix = "Copy the tokenizer's files from the model that these weights belong to."
        problems.append(Problem("model", message, fix))
    if problems:
        raise RequestError(*problems)
    for warning in (*_unused_tensors(plan, skeleton), *_tokenizer_warnings(source, tokenizer, rows)):
        progress.warn(warning)
    return tokenizer


def check_source(plan: Plan, device: torch.device) -> list[str]:
    """Does `check_source_values` for all of the source's tensors, unless an earlier job has."""

    def read_and_check() -> list[str]:
        all_zero = []
        for block in (None, *range(len(plan.anatomy.blocks))):
            for piece in pieces_of(plan.source, plan.anatomy, block):
                all_zero += check_source_values(plan, read_tensors(plan.source, piece.names, device))
                return_freed_memory()
        return all_zero

    return cache.cached("zeros", [cache_key(plan.source), cache.versions()], read_and_check)


def check_source_values(plan: Plan, values: Values) -> list[str]:
    """Raises UnsoundSource if a piece of the source holds unsound values. Returns its matrices that are all zero."""
    anatomy = plan.anatomy
    extremes = extremes_of(values)
    not_finite = [name for name, both in extremes.items() if not is_sound(values[name], both)]
    all_zero = [name for name, both in extremes.items() if both == [0, 0] and values[name].dim() >= 2]
    problems = []
    if not_finite:
        problems.append(Problem(some(not_finite), "The source holds NaN or infinite values here.", _COPY_AGAIN))
    if anatomy.embedding in all_zero:
        problems.append(Problem(anatomy.embedding, "The source holds only zeros here.", _COPY_AGAIN))
    if plan.source.is_tied and anatomy.head and not anatomy.head_is_embedding and anatomy.embedding in values:
        head = values[anatomy.head.tensor]
        if not torch.equal(head, values[anatomy.embedding].to(head.dtype)):
            message = f"{CONFIG} ties the head to the embedding, but the weights hold a head that differs from it."
            fix = "Engines would ignore that head. Set tie_word_embeddings to false."
            problems.append(Problem("model", message, fix))
    if problems:
        raise UnsoundSource(*problems)
    return all_zero


def warn_of_zeros(all_zero: list[str], progress: Progress) -> None:
    """Names the source's matrices that hold only zeros, if there are any."""
    if all_zero:
        progress.warn(f"The source holds only zeros in {some(all_zero)}, as happens when a copy is damaged.")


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
            message = f"It has the shape {list(shape)}, but {CONFIG} calls for {list(wanted.shape)}."
            yield Problem(name, message, WRONG_CONFIG)
    unused = [it.name for it in plan.selection.schemes if skeleton.value(it.weight_name) is None and not it.in_draft]
    if unused:
        message = f"The checkpoint has these layers, but the model that {CONFIG} describes has no use for them."
        yield Problem(some(unused), message, f"{WRONG_CONFIG} To keep them as they are, exclude them.")


def _unused_tensors(plan: Plan, skeleton: Skeleton) -> Iterator[str]:
    """Older checkpoints hold buffers that the model now computes, so only weights and biases count."""
    stacks = {layer.tensor for layer in plan.anatomy.layers if layer.is_stacked}
    unused = []
    for name in chain.from_iterable(plan.anatomy.blocks):
        is_parameter = name.endswith((".weight", ".bias")) and len(plan.source.tensors[name].shape) <= 2
        is_unused = name not in stacks and skeleton.value(name) is None
        if is_parameter and is_unused and not skeleton.expects_no_use_for(name):
            unused.append(name)
    if unused:
        yield f"The model that {CONFIG} describes has no use for {some(unused)}, which the checkpoint holds."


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
