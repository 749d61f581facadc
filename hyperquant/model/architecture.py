"""Says whether transformers can build a checkpoint's model, with whose code, and whether that model writes text."""

import re
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from hyperquant.core.errors import Problem, shorten, some
from hyperquant.model import names
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.family import family_of
from hyperquant.model.files import TOKENIZER, TOKENIZER_CONFIG
from hyperquant.model.folder import read_json
from hyperquant.model.locate import with_tokenizer

TRUST_THE_CODE = "Read its .py files, then add trust_remote_code=true to the command."
_WRITES_TEXT = "Name a model that writes text, such as a Llama, Qwen or Granite."


def is_built_in(model: Checkpoint) -> bool:
    """Whether transformers has its own class for the model. That class is used even if the model brings code."""
    if model.config.get("vision_config") and model.built_as in _classes("IMAGE_TEXT_TO_TEXT"):
        return True
    return model.built_as in _classes("CAUSAL_LM")


def own_tokenizer_class(model: Checkpoint) -> str | None:
    """The class in the model's own code that reads its vocabulary, where there is no tokenizer.json to go by."""
    has_code = any(file.endswith(".py") for file in model.files)
    if TOKENIZER in model.files or TOKENIZER_CONFIG not in model.files or not has_code:
        return None
    classes = read_json(with_tokenizer(model).path(TOKENIZER_CONFIG)).get("auto_map")
    if isinstance(classes, dict):
        classes = classes.get("AutoTokenizer")
    return next(filter(None, classes or ()), None)


def can_be_run(model: Checkpoint, trust: bool) -> bool:
    """Whether there is code that may build the model. For a family that has a file, only transformers' is taken."""
    return bool(model.file_format) or is_built_in(model) or (trust and has_usable_code(model))


def has_usable_code(model: Checkpoint) -> bool:
    """Whether the model brings code that would be run if the user trusted it."""
    return "AutoModelForCausalLM" in (model.config.get("auto_map") or ()) and family_of(model.model_type) is None


def code_problems(model: Checkpoint, trust: bool) -> Iterator[Problem]:
    """Yields a problem if transformers knows the model as one that writes no text, or may not load its tokenizer."""
    if model.file_format:
        return
    is_known = (_models_folder() / model.model_type.replace("-", "_")).is_dir()
    if is_known and not is_built_in(model) and not has_usable_code(model) and not family_of(model.model_type):
        message = f"transformers knows the type {model.model_type}, but not as that of a model that writes text."
        yield Problem("model", message, _WRITES_TEXT)
    elif not trust and is_built_in(model) and own_tokenizer_class(model):
        yield Problem("model", f"The tokenizer of {model.name} needs its own Python code to run.", TRUST_THE_CODE)


def other_purpose(model: Checkpoint, anatomy: Anatomy) -> Problem | None:
    """Why the model is not one that writes text, if it is not. Nothing here would measure what it does instead."""
    classes = [str(name) for name in model.config.get("architectures") or ()]
    other_heads = [name for name in anatomy.outside if names.pattern("other_head").search(name)]
    if "modules.json" in model.files:
        cause = "is an embedding model or a reranker, as its modules.json shows"
    elif other_heads:
        cause = f"has the head {some(other_heads, 1)}, as a reward model or a classifier does"
    elif classes and not any(map(names.pattern("text_generator").search, classes)):
        cause = f"is a {shorten(classes[0])}"
    elif model.setting("is_causal") is False or model.setting("use_bidirectional_attention") in (True, "all"):
        cause = "attends in both directions, as an embedding model does"
    else:
        return None
    message = f"{model.name} {cause}. hyperquant measures only the prediction of text, so it would not see the harm."
    return Problem("model", message, _WRITES_TEXT)


@cache
def _classes(task: str) -> frozenset[str]:
    """The model types in one of transformers' tables. The file is searched, since importing it takes seconds."""
    code = (_models_folder() / "auto" / "modeling_auto.py").read_text("utf-8")
    table = code.partition(f"\nMODEL_FOR_{task}_MAPPING_NAMES = ")[2].partition("\n)")[0]
    return frozenset(re.findall(r'\(\s*"([\w.-]+)",', table))


def _models_folder() -> Path:
    package = find_spec("transformers")
    assert package is not None
    return Path(str(package.origin)).with_name("models")
