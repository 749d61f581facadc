"""The typed form of a recipe and of a whole request. Unknown keys are refused, and a word's case never matters."""

import operator
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import PydanticCustomError

from hyperquant.config import catalog
from hyperquant.config.base import Frozen
from hyperquant.config.bases import Base
from hyperquant.config.catalog import Gpu
from hyperquant.config.digests import Digests
from hyperquant.core.conf import names_in, read_conf
from hyperquant.core.errors import shorten, suggest

_ANSWER_TOKENS = 256


def mistake(message: str, fix: str) -> PydanticCustomError:
    """The error for a validator to raise, which reaches the user as a message and a fix."""
    return PydanticCustomError("mistake", "{message}", {"message": message, "fix": fix})


def one_of(kind: str, known: Collection[str]) -> BeforeValidator:
    """A validator for a field that takes one of the `known` words. Its error calls such a word a `kind`."""

    def validate(value: Any) -> str:
        return _word(value, kind, known, aliases={})

    return BeforeValidator(validate, json_schema_input_type=Literal[tuple(known)])


def _word(value: Any, kind: str, known: Collection[str], aliases: Mapping[str, str]) -> str:
    word = str(value).strip().lower()
    word = aliases.get(word, word)
    if word not in known:
        raise mistake(f"'{shorten(str(value))}' is not a known {kind}.", suggest(word, known))
    return word


def known_scheme(value: Any) -> str:
    """The scheme that a name or an alias stands for."""
    if str(value).lower() in read_conf("schemes")["unexportable"]:
        raise mistake(f"Quark cannot export and reload {value}.", "Use mxfp4, mxfp6_e2m3 or fp8.")
    names, other_names = catalog.scheme_names()
    spellings = {name.lower(): name for name in names}
    aliases = {alias.lower(): name.lower() for alias, name in other_names.items()}
    word = str(value).strip().lower()
    is_foreign = any(fnmatchcase(word, pattern) for pattern in read_conf("other_tools")["schemes_without_equal"])
    if is_foreign and word not in aliases and word not in spellings:
        raise mistake(
            f"hyperquant has no exact equal of {shorten(str(value))}.", "`hyperquant plan` lists its schemes."
        )
    return spellings[_word(value, "scheme", spellings, aliases)]


def known_algorithm(value: Any) -> str:
    """The algorithm that a name or an alias stands for."""
    return _word(value, "algorithm", catalog.algorithms(), catalog.algorithm_aliases())


def _null_if_off(value: Any) -> Any:
    # YAML reads a bare `no` or `off` as False.
    if value is False or str(value).lower() in ("none", "null", "off", "no"):
        return None
    return value


def _flag_or_file(value: Any) -> Any:
    if _null_if_off(value) is None or str(value).lower() == "false":
        return False
    return True if str(value).lower() in ("true", "yes", "on") else value


def fp8_or_off(value: Any) -> str | None:
    """The format of the KV cache or of attention, which is None if they are not quantized."""
    if _null_if_off(value) is None:
        return None
    if str(value).lower() not in ("fp8", "fp8_e4m3"):
        raise mistake(f"'{shorten(str(value))}' is not a format that engines read here.", "Use fp8 or null.")
    return "fp8"


def _listed(value: Any) -> Any:
    if value is None:
        return ()
    if isinstance(value, str):
        return [value]
    return value


OffIsNull = BeforeValidator(_null_if_off)
FlagOrFile = BeforeValidator(_flag_or_file)
Listed = BeforeValidator(_listed)
SchemeName = Annotated[str, BeforeValidator(known_scheme)]
Fp8OrOff = Annotated[str | None, BeforeValidator(fp8_or_off)]
Names = Annotated[tuple[str, ...], Listed]
Algorithms = Annotated[tuple[Annotated[str, BeforeValidator(known_algorithm)], ...], Listed, OffIsNull]


def _device(value: Any) -> str:
    name = str(value).lower()
    if name in ("cuda", "gpu"):
        name = "cuda:0"
    elif name.isdecimal():
        name = f"cuda:{name}"
    if not re.fullmatch(r"auto|cpu|all|cuda:\d{1,2}", name):
        raise mistake(f"'{shorten(str(value))}' is not a device.", "Use auto, cpu, cuda:N (on ROCm too) or all.")
    return name


def _parameter_count(value: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mbt])", str(value).lower())
    count = 0.0
    if match:
        count = float(match[1]) * {"m": 1e6, "b": 1e9, "t": 1e12}[match[2]]
    if not 1e8 <= count <= 1e13:
        raise mistake(f"'{shorten(str(value))}' is not a size from 100m to 10t.", "Write it as in params=7b.")
    return count


def _two_or_more(lengths: tuple[int, ...]) -> tuple[int, ...]:
    if min(lengths) < 2:
        raise mistake("One token has no time per token.", "Use 2 or more.")
    return lengths


def _without_quotes(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,12}", value.strip()):
        return int(value)
    return value


def _in_a_list(value: Any) -> Any:
    if isinstance(value, int):
        return [value]
    return value


def _empty_if_null(value: Any) -> Any:
    if value is None:
        return ""
    return value


def _is_unset(value: Any) -> bool:
    return value is None


def _export_words() -> list[str]:
    return list(dict.fromkeys(entry.export for entry in catalog.formats().values()))


Whole = BeforeValidator(_without_quotes)
Count = Annotated[int, Field(strict=True, ge=1, le=1_000_000), Whole]
Sizes = Annotated[tuple[Count, ...], Field(min_length=1, max_length=50), BeforeValidator(_in_a_list)]
Length = Annotated[int, Field(strict=True, ge=2, le=1_000_000), Whole]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**32), Whole]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1, max_length=1000)]
Gpus = Annotated[Count, Field(le=1024)]
EngineName = Annotated[str, one_of("engine", names_in("engines"))]


class TextChoice(Frozen):
    """Which part of a text source is used."""

    samples: Count = 16
    seq_len: Length = 256
    seed: Seed = 0
    subset: Text | None = None
    split: Text | None = None
    column: Text | None = None


class Calibration(TextChoice):
    """The text that scales and algorithms learn from."""

    dataset: Text = "general"
    batch_size: Count = 16
    # Left out of a dump unless it is set, so that the keys of stored sweeps stay as they are.
    general_samples: Annotated[int, Field(strict=True, ge=0, le=1000), Whole] = Field(
        default=0, exclude_if=operator.not_
    )

    @property
    def added_samples(self) -> int:
        """How many samples of `general` are added to the `dataset`'s. It is never added to itself."""
        return 0 if self.dataset == "general" else self.general_samples

    @property
    def all_samples(self) -> int:
        return self.samples + self.added_samples


class Evaluation(TextChoice):
    """How the export is measured against its source, and the gates that it must pass."""

    text: Annotated[Text | None, OffIsNull] = "general"
    tasks: Names = ()
    limit: Count | None = None
    num_fewshot: Annotated[int, Field(strict=True, ge=0, le=1000), Whole] | None = None
    chat_template: bool | None = None
    """None leaves it to each task."""
    batch_size: Count | None = None
    backend: Annotated[str, one_of("backend", ["auto", "transformers", "vllm", "server"])] = "auto"
    perplexity: Annotated[Text | None, OffIsNull] = None
    max_gap: Annotated[Amount, Field(le=1)] | None = 0.03
    max_kl: Amount | None = None
    # Left out of a dump unless it is set, so that the keys of stored sweeps stay as they are.
    strict: bool = Field(default=False, exclude_if=operator.not_)
    answers: Annotated[bool | Text, FlagOrFile] = Field(default=False, exclude_if=operator.not_)
    """True is for the built-in prompts."""
    answer_tokens: Count = Field(default=_ANSWER_TOKENS, exclude_if=lambda count: count == _ANSWER_TOKENS)


class Template(Frozen):
    """The layers whose outputs are attention's inputs, for models whose names we cannot tell them from."""

    kv_layers: Names = ()
    q_layers: Names = ()


class Export(Frozen):
    """The kind of files to write."""

    format: Annotated[str, one_of("format", _export_words())] = catalog.default_format().export


class Goal(Frozen):
    """What a search aims for, in place of a scheme."""

    max_kl: Annotated[Amount, Field(gt=0)] | None = None
    max_gb: Annotated[Amount, Field(gt=0, le=1e6)] | None = None
    quality: Annotated[str, one_of("quality", read_conf("search")["qualities"])] | None = None
    schemes: Annotated[tuple[SchemeName, ...], Listed] = ()
    effort: Annotated[str, one_of("effort", read_conf("search")["efforts"])] | None = Field(
        default=None, exclude_if=operator.not_
    )

    @property
    def kl_limit(self) -> float | None:
        """None if the goal is a size alone."""
        if self.max_kl or (self.max_gb and not self.quality):
            return self.max_kl
        return float(read_conf("search")["qualities"][self.quality or "high"])


class Recipe(Frozen):
    """All that a recipe's file may say. docs/recipes.md explains each key."""

    description: Annotated[str, BeforeValidator(_empty_if_null)] = ""
    model: Text | None = None
    revision: Text | None = None
    base_model: Text | None = Field(default=None, exclude_if=operator.not_)
    base_revision: Text | None = Field(default=None, exclude_if=operator.not_)
    scheme: SchemeName | None = None
    goal: Goal | None = Field(default=None, exclude_if=_is_unset)
    engine: EngineName | None = Field(default=None, exclude_if=operator.not_)
    tp: Gpus | None = Field(default=None, exclude_if=operator.not_)
    """A request takes these two over, and its recipe then has neither."""
    kv_cache: Fp8OrOff = None
    min_kv_scale: Annotated[Amount, Field(le=100)] = 0.0
    attention: Fp8OrOff = None
    algorithm: Algorithms = ()
    smoothing_strength: Annotated[Amount, Field(le=1)] | None = Field(default=None, exclude_if=_is_unset)
    gptq_damping: Annotated[Amount, Field(gt=0, le=1)] | None = Field(default=None, exclude_if=_is_unset)
    include_layers: Names = Field(default=(), exclude_if=operator.not_)
    exclude_layers: Names = ()
    layers: Annotated[dict[str, SchemeName], BeforeValidator(lambda value: value or {})] = {}
    template: Template = Template()
    calibration: Calibration = Calibration()
    device: Annotated[str, BeforeValidator(_device)] = "auto"
    export: Export = Export()
    evaluation: Evaluation = Evaluation()
    digests: Digests | None = Field(default=None, exclude_if=operator.not_)

    @property
    def format(self) -> catalog.FormatEntry:
        """The format in which the export is written."""
        return catalog.format_for(self.export.format, self.scheme)


class Bench(Frozen):
    """The loads of a serving benchmark."""

    enabled: bool
    concurrency: Sizes
    input_len: Sizes
    output_len: Annotated[Sizes, AfterValidator(_two_or_more)]
    requests: Count | None
    seed: Seed
    generator: Annotated[str, one_of("generator", read_conf("generators"))] | None
    generator_path: Text | None
    tokenizer: Text | None


class Settings(Frozen):
    """What only the command line may set. The defaults are in conf/config.yaml."""

    recipe: Recipe | None = None
    gpu: Gpu | None = None
    quantize: str | None
    model: Text | None
    params: Annotated[float, BeforeValidator(_parameter_count)] | None
    engine: EngineName | None
    tp: Gpus
    dp: Gpus
    concurrency: Count | None
    context: Annotated[int, Field(strict=True, ge=1, le=100_000_000), Whole] | None
    output_dir: Text | None
    overwrite: bool
    on_unsupported: Annotated[str, one_of("choice", ["fail", "skip"])]
    allow_emulated: bool
    workers: Gpus | None
    trust_remote_code: bool
    quote_text: bool
    task_dir: Text | None
    source_url: Text | None
    export_url: Text | None
    engine_path: Text | None
    engine_args: Names
    llamacpp_dir: Text | None
    bench: Bench


class Request(Settings):
    """One job. `recipe.model` is the model to quantize, after `model=` has had its say."""

    recipe: Recipe
    gpu: Gpu
    engine: str
    recipe_name: str
    model_replaced: bool
    is_preview: bool = False
    """Whether it is only to be planned, for which a model's config is enough."""
    is_made: bool = False
    """Whether the export exists already, and is only to be measured."""
    checkpoint: str | None = None
    """A checkpoint of the recipe's model that was quantized elsewhere, and is measured in place of an export."""
    config_dir: Path | None = None
    overridden: tuple[str, ...] = ()
    """The keys that the command line sets, by an override or in words."""
    layer_words: dict[str, tuple[str, ...]] = {}
    """The patterns that each word for layers in `quantize` stands for."""
    dropped_base: Base | None = None
    """The recipe's base, if another model has taken the place of its adapter."""
    warnings: tuple[str, ...] = ()
    """What reading the recipe has found, for the plan to show."""

    @property
    def names_its_gpus(self) -> bool:
        """Whether the user has said how many GPUs will serve the model."""
        return not {"tp", "dp"}.isdisjoint(self.overridden)

    @property
    def loader(self) -> catalog.Engine:
        """The engine, with the rules that it has for the recipe's format."""
        return catalog.loader(self.engine, self.recipe.format.name)
