"""The typed form of a recipe and of a whole request. Unknown keys are refused."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from hyperquant.config.base import Frozen
from hyperquant.config.catalog import Gpu
from hyperquant.config.words import Algorithms, Fp8OrOff, Listed, Names, OffIsNull, SchemeName, mistake, one_of
from hyperquant.core.conf import names_in, read_conf


def _device(value: Any) -> str:
    name = str(value).lower()
    name = {"cuda": "cuda:0", "gpu": "cuda:0"}.get(name, f"cuda:{name}" if name.isdecimal() else name)
    if not re.fullmatch(r"auto|cpu|all|cuda:\d{1,2}", name):
        raise mistake(f"'{str(value)[:80]}' is not a device.", "Use auto, cpu, cuda:N (on ROCm too) or all.")
    return name


def _parameter_count(value: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mbt])", str(value).lower())
    count = float(match[1]) * {"m": 1e6, "b": 1e9, "t": 1e12}[match[2]] if match else 0
    if not 1e8 <= count <= 1e13:
        raise mistake(f"'{str(value)[:80]}' is not a size from 100m to 10t.", "Write it as in params=7b.")
    return count


def _two_or_more(lengths: tuple[int, ...]) -> tuple[int, ...]:
    if min(lengths) < 2:
        raise mistake("One token has no time per token.", "Use 2 or more.")
    return lengths


Count = Annotated[int, Field(strict=True, ge=1, le=1_000_000)]
Sizes = Annotated[
    tuple[Count, ...], Field(min_length=1, max_length=50), BeforeValidator(lambda v: [v] if isinstance(v, int) else v)
]
Length = Annotated[int, Field(strict=True, ge=2, le=1_000_000)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**32)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1, max_length=1000)]


class TextChoice(Frozen):
    """Which part of a text source is used."""

    samples: Count = 16
    seq_len: Length = 256
    seed: Seed = 0
    subset: Text | None = None
    split: Text | None = None
    column: Text | None = None


class Calibration(TextChoice):
    dataset: Text = "self"
    batch_size: Count = 16


class Evaluation(TextChoice):
    text: Annotated[Text | None, OffIsNull] = "self"
    tasks: Names = ()
    limit: Count | None = None
    num_fewshot: Annotated[int, Field(strict=True, ge=0, le=1000)] | None = None
    chat_template: bool = False
    batch_size: Count | None = None
    backend: Annotated[str, one_of("backend", lambda: ["transformers", "vllm", "server"])] = "transformers"
    perplexity: Annotated[Text | None, OffIsNull] = None
    max_gap: Annotated[Amount, Field(le=1)] | None = 0.03
    max_kl: Amount | None = None


class Template(Frozen):
    """The layers whose outputs are attention's inputs, for models whose names we cannot tell them from."""

    kv_layers: Names = ()
    q_layers: Names = ()


class Export(Frozen):
    format: Annotated[str, one_of("format", lambda: ["safetensors", "gguf", "onnx"])] = "safetensors"


class Goal(Frozen):
    max_kl: Annotated[Amount, Field(gt=0)] | None = None
    max_gb: Annotated[Amount, Field(gt=0, le=1e6)] | None = None
    quality: Annotated[str, one_of("quality", lambda: read_conf("search")["qualities"])] | None = None
    schemes: Annotated[tuple[SchemeName, ...], Listed] = ()

    @property
    def kl_limit(self) -> float | None:
        """None if the goal is a size alone."""
        if self.max_kl or (self.max_gb and not self.quality):
            return self.max_kl
        return float(read_conf("search")["qualities"][self.quality or "high"])


class Recipe(Frozen):
    description: Annotated[str, BeforeValidator(lambda value: "" if value is None else value)] = ""
    model: Text | None = None
    revision: Text | None = None
    scheme: SchemeName | None = None
    goal: Goal | None = Field(None, exclude_if=lambda goal: goal is None)
    kv_cache: Fp8OrOff = None
    min_kv_scale: Annotated[Amount, Field(le=100)] = 0.0
    attention: Fp8OrOff = None
    algorithm: Algorithms = ()
    exclude_layers: Names = ()
    layers: Annotated[dict[str, SchemeName], BeforeValidator(lambda value: value or {})] = {}
    template: Template = Template()
    calibration: Calibration = Calibration()
    device: Annotated[str, BeforeValidator(_device)] = "auto"
    export: Export = Export()
    evaluation: Evaluation = Evaluation()

    @property
    def format(self) -> str:
        """NF4 is safetensors too, but not as Quark writes them."""
        return "nf4" if (self.scheme, self.export.format) == ("nf4", "safetensors") else self.export.format


class Bench(Frozen):
    enabled: bool
    concurrency: Sizes
    input_len: Sizes
    output_len: Annotated[Sizes, AfterValidator(_two_or_more)]
    requests: Count | None
    seed: Seed
    generator: Annotated[str, one_of("generator", lambda: read_conf("generators"))] | None
    generator_path: Text | None
    tokenizer: Text | None


class Settings(Frozen):
    """What only the command line may set. The defaults are in conf/config.yaml."""

    recipe: Recipe | None = None
    gpu: Gpu | None = None
    quantize: str | None
    model: Text | None
    params: Annotated[float, BeforeValidator(_parameter_count)] | None
    engine: Annotated[str, one_of("engine", lambda: names_in("engines"))] | None
    tp: Annotated[Count, Field(le=1024)]
    context: Annotated[int, Field(strict=True, ge=1, le=100_000_000)] | None
    output_dir: Text | None
    overwrite: bool
    on_unsupported: Annotated[str, one_of("choice", lambda: ["fail", "skip"])]
    allow_emulated: bool
    trust_remote_code: bool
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
