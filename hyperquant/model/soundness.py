"""Finds where a source's files, config and tensor headers disagree. runtime/source_check.py goes on from here."""

from collections.abc import Iterator

from hyperquant.core.errors import Problem, some
from hyperquant.model import names
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.card_metadata import card_metadata
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion.headers import is_packed
from hyperquant.model.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, CONFIG, INDEX, SINGLE_FILE, is_vocabulary

WRONG_CONFIG = "Check that config.json belongs to these weights, and that the model was copied whole."
MERGE_THE_ADAPTER = "Merge it into its base model with peft's merge_and_unload, and name the saved folder."

_EXTRA_BLOCK_KEYS = ("num_nextn_predict_layers", "num_mtp_modules", "num_mtp_layers", "mtp_num_hidden_layers")
_DTYPE_IN_CONFIG = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def storage_problems(source: Checkpoint) -> Iterator[Problem]:
    """Yields a problem if the tensors are not the plain weights of one model, though the config says nothing else."""
    if source.merge:
        source = source.merge.base
    adapter = list(filter(names.pattern("adapter").search, source.tensors))
    # Nobody can move a file out of someone else's repository, so there it is only a warning.
    if source.revision is None:
        adapter += [file for file in ADAPTER_WEIGHTS if file in source.files]
    if adapter:
        message = f"{source.name} holds a LoRA adapter ({some(adapter, 2)}), which would be left out of the export."
        fix = MERGE_THE_ADAPTER
        if adapter[0] in ADAPTER_WEIGHTS:
            fix = "Move the adapter's files to a folder of their own. Then name that one, or this for the base alone."
        yield Problem("model", message, fix)
    has_shards = any(file.startswith("model-") and file.endswith(".safetensors") for file in source.files)
    if INDEX in source.files and source.weight_files == [SINGLE_FILE] and has_shards:
        message = f"{source.name} holds both {SINGLE_FILE}, which transformers reads, and shards, which vLLM reads."
        yield Problem("model", message, "Move the older of the two out of the folder.")

    quantized = [f"{name} is {tensor.dtype}" for name, tensor in source.tensors.items() if is_packed(name, tensor)]
    if quantized:
        message = f"{some(quantized, 1)}, but {CONFIG} has no quantization_config that says how to read it."
        yield Problem("model", message, "Restore the config that came with these weights, or start from a BF16 model.")


def disagreements(source: Checkpoint, anatomy: Anatomy) -> Iterator[Problem]:
    """Yields a problem for each thing that the config calls for and the source lacks, or the other way round."""
    count = source.block_count
    if count is not None:
        missing = [str(block) for block in range(count) if block >= len(anatomy.blocks) or not anatomy.blocks[block]]
        if missing:
            message = f"{CONFIG} calls for {count} blocks, but there are no tensors for block {some(missing)}."
            yield Problem("model", message, WRONG_CONFIG)
        # A multi-token-prediction head may be stored as further blocks.
        if anatomy.stored_blocks > count + source.size(*_EXTRA_BLOCK_KEYS):
            message = f"{CONFIG} calls for {count} blocks, but the weights hold {anatomy.stored_blocks}."
            yield Problem("model", message, WRONG_CONFIG)

    if source.file_format or not source.files:
        return
    if not any(map(is_vocabulary, source.files)):
        message = f"{source.name} has no tokenizer, such as tokenizer.json, so no engine could serve it."
        fix = "Copy the tokenizer's files into it, or save them there with the tokenizer's save_pretrained."
        yield Problem("model", message, fix)

    assert anatomy.embedding is not None
    shape = source.tensors[anatomy.embedding].shape
    for key, found in zip(("vocab_size", "hidden_size"), shape, strict=True):
        stated = source.setting(key)
        if anatomy.family and stated is not None and stated != found:
            message = f"{CONFIG} has {key} {stated}, but {anatomy.embedding} has the shape {list(shape)}."
            yield Problem("model", message, WRONG_CONFIG)
    if anatomy.head_is_embedding and source.is_tied is False:
        head = names.usual_module("head")
        message = f"{CONFIG} does not tie the head to the embedding, but there is no {head}.weight."
        yield Problem("model", message, WRONG_CONFIG)


def warnings_about(source: Checkpoint) -> Iterator[str]:
    """Yields a warning for each oddity that does not stand in the way of a sound export."""
    if source.file_format:
        return
    if source.merge:
        source = source.merge.base
    adapter = [file for file in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if file in source.files]
    if adapter:
        yield f"{source.name} has a LoRA adapter's {some(adapter)}. No adapter is merged: only the base is quantized."
    if lacks_processor(source):
        yield (
            f"{source.name} has a vision tower but no preprocessor_config.json or processor_config.json, without which "
            "vLLM serves it for text alone, and SGLang not at all. Copy them from a release in transformers' format."
        )
    if source.storage and not source.encoded_weights:
        yield f"{CONFIG} has a quantization_config, but no weight is quantized. The weights are read as they are."
    stated = source.setting("dtype", "torch_dtype")
    if stated in _DTYPE_IN_CONFIG.values() and stated != _DTYPE_IN_CONFIG[source.dtype]:
        yield (
            f"{CONFIG} gives the type {stated}, but the weights are {_DTYPE_IN_CONFIG[source.dtype]}. They are "
            "quantized and measured as they are stored, while an engine goes by the config."
        )


def require_readable_cards(source: Checkpoint) -> None:
    """Raises RequestError for a card, among the source's files that are on this machine, whose YAML is past a limit."""
    for part in source.parts:
        for file in part.files:
            if part.folder and file.lower() == CARD.lower():
                card_metadata(part.path(file))


def lacks_processor(source: Checkpoint) -> bool:
    """Whether the model has a vision tower, and not the settings by which an engine would prepare an image for it."""
    has_settings = any(file.endswith("processor_config.json") for file in source.files)
    return bool(source.config.get("vision_config")) and not has_settings


def files_left_out(source: Checkpoint) -> list[str]:
    """The source's files that are neither read nor kept. A folder is named once, and hidden files not at all."""
    if source.merge:
        return list(dict.fromkeys([*files_left_out(source.merge.adapter), *files_left_out(source.merge.base)]))
    used = {INDEX, *source.defining_files, *source.auxiliary_files}
    left = [file for file in source.files if file not in used and not file.startswith(".")]
    return list(dict.fromkeys("".join(file.partition("/")[:2]) for file in left))
