"""The options in an adapter_config.json: those that bear on a merge, and refusals for those that cannot be merged."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field, StrictBool, ValidationError

from hyperquant.config.base import Frozen
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import ADAPTER_CONFIG
from hyperquant.model.soundness import MERGE_THE_ADAPTER

SAVE_AGAIN = "Save the adapter again with peft's save_pretrained."
_CONVERT = (
    "Convert it to a plain LoRA adapter, with path_initial_model_for_weight_conversion in peft's save_pretrained. "
    "Or merge it where it was trained, and name the saved folder."
)

Rank = Annotated[int, Field(gt=0)]
Alpha = Annotated[float, Field(allow_inf_nan=False)]


class LoraOptions(Frozen):
    """The fields of peft's LoraConfig that a merge reads, with peft's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    peft_type: str
    peft_version: str | None = None
    task_type: str | None = None
    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    init_lora_weights: StrictBool | str = True
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    target_parameters: list[str] = []
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool = False

    @property
    def part_taken_from_base(self) -> str | None:
        """The initialisation, if it is one that takes a part out of the base's weights."""
        name = str(self.init_lora_weights).lower()
        return name if name in read_conf("adapters")["initialisations"]["repeated"] else None

    def lays_out_experts_as_today(self, model_type: str) -> bool:
        """Whether the peft that saved the adapter is known to store an update to stacked experts as today's does."""
        known = read_conf("adapters")
        release = _release(self.peft_version)
        if model_type in known["experts_as_today_before_0_19"] and release < (0, 19):
            return True
        return release >= _release(known["experts_as_today_from"])

    def rank_of(self, target: str) -> int:
        """The rank of the update to this module or parameter."""
        return int(_by_pattern(self.rank_pattern, target, self.r))

    def scale_of(self, target: str) -> float:
        """What the product of its two factors is multiplied by."""
        alpha = _by_pattern(self.alpha_pattern, target, self.lora_alpha)
        if self.use_rslora:
            return alpha / math.sqrt(self.rank_of(target))
        return alpha / self.rank_of(target)

    def targets_module(self, module: str) -> bool:
        """Whether peft would give this module an update, and so load the adapter's tensors for it."""
        if _is_named(module, self.exclude_modules):
            return False
        if self.target_modules is None or str(self.target_modules).lower() == "all-linear":
            return True
        if isinstance(self.target_modules, str) or module in self.target_modules:
            return _is_named(module, self.target_modules)
        blocks = self.layers_to_transform
        if isinstance(blocks, int):
            blocks = [blocks]
        is_in_the_blocks = not blocks or any(f".{block}." in module for block in blocks)
        return is_in_the_blocks and _is_named(module, self.target_modules)

    def targets_parameter(self, parameter: str) -> bool:
        """Whether `target_parameters` names it."""
        return _is_named(parameter, self.target_parameters)

    def saves_a_copy_of(self, module: str) -> bool:
        """Whether `modules_to_save` names the module, or one that holds it."""
        return any(f".{name}." in f".{module}." or module.endswith(name) for name in self.modules_to_save)

    def trained_tokens_of(self, module: str) -> list[int]:
        """The rows of this embedding or head that were trained."""
        if not isinstance(self.trainable_token_indices, dict):
            return self.trainable_token_indices or []
        return next((rows for name, rows in self.trainable_token_indices.items() if module.endswith(name)), [])


def read_options(adapter: Checkpoint) -> LoraOptions:
    """The adapter's options. Raises RequestError that names each one that is wrong, or that cannot be merged."""
    if problems := list(_refusals(adapter.config)):
        raise RequestError(*problems)
    given = {key: adapter.config[key] for key in LoraOptions.model_fields if adapter.config.get(key) is not None}
    try:
        options = LoraOptions(**given)
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(Problem(_at(first["loc"][0]), f"{first['msg']}.", SAVE_AGAIN)) from error
    _require_valid_patterns(options)
    return options


def _refusals(config: dict[str, Any]) -> Iterator[Problem]:
    kind = config.get("peft_type")
    if str(kind).upper() != "LORA":
        message = f"It is {kind or 'missing'}, and only LORA adapters are merged."
        yield Problem(_at("peft_type"), message, MERGE_THE_ADAPTER)
        return
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        message = f"It is {config['task_type']}, so the adapter is not for a model that writes text."
        yield Problem(_at("task_type"), message, "Name an adapter that was trained for CAUSAL_LM.")

    known = read_conf("adapters")
    start = config.get("init_lora_weights")
    usable = known["initialisations"]["leave_the_base"] + known["initialisations"]["repeated"]
    if isinstance(start, str) and start.lower() not in usable:
        message = f"It is {start}, which changes the base's weights in a way that hyperquant cannot repeat."
        yield Problem(_at("init_lora_weights"), message, _CONVERT)
    is_newer = _release(config.get("peft_version"))[:2] > _release(known["newest_peft"])
    for key, value in config.items():
        is_unknown = key not in LoraOptions.model_fields and key not in known["ignored_options"]
        if value and (key in known["refused_options"] or (is_unknown and is_newer)):
            yield Problem(_at(key), "hyperquant does not merge adapters that use this option.", MERGE_THE_ADAPTER)


def _release(version: object) -> tuple[int, ...]:
    """The numbers in a version of peft. One from before 0.18 does not record itself, and has none."""
    return tuple(map(int, re.findall(r"\d{1,9}", str(version))[:3]))


def _require_valid_patterns(options: LoraOptions) -> None:
    patterns = {"rank_pattern": list(options.rank_pattern), "alpha_pattern": list(options.alpha_pattern)}
    for key in ("target_modules", "exclude_modules"):
        if isinstance(getattr(options, key), str):
            patterns[key] = [getattr(options, key)]
    for key, listed in patterns.items():
        for pattern in listed:
            try:
                re.compile(pattern)
                if key.endswith("_pattern"):
                    re.compile(_at_the_end(pattern))
            except re.error as error:
                message = f"{pattern} is not a regular expression ({error})."
                raise RequestError(Problem(_at(key), message, SAVE_AGAIN)) from error


def _by_pattern(values: Mapping[str, float], target: str, default: float) -> float:
    """As in peft, the first pattern counts that matches the end of the name."""
    return next((value for pattern, value in values.items() if re.match(_at_the_end(pattern), target)), default)


def _at_the_end(pattern: str) -> str:
    return rf"(.*\.)?({pattern})$"


def _is_named(name: str, names: list[str] | str | None) -> bool:
    """A list holds ends of names, and a string is a regular expression for the whole name."""
    if isinstance(names, str):
        return re.fullmatch(names, name) is not None
    return any(f".{name}".endswith(f".{end}") for end in names or ())


def _at(key: object) -> str:
    return f"{ADAPTER_CONFIG}: {key}"
