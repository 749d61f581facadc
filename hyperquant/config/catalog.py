"""What hyperquant knows about schemes, GPUs, engines, formats, algorithms and data sets, read from conf/."""

from collections.abc import Iterable
from functools import cache
from typing import Literal

from hyperquant.config.base import Frozen
from hyperquant.core.conf import names_in, read_conf

Support = Literal["native", "weight-only", "emulated", "unsupported"]
LayerKind = Literal["dense", "experts"]


class Scheme(Frozen):
    """How a layer is stored, and how its inputs are rounded. conf/schemes.yaml names each one."""

    weights: Literal["fp8_e4m3", "int8", "int4", "uint4", "fp4", "fp6_e2m3", "fp6_e3m2"]
    per: Literal["tensor", "channel", "group", "block"]
    group_size: int | None = None
    scale: Literal["float", "e8m0", "e5m3", "e4m3"] = "float"
    two_stage: bool = False
    activations: str | None = None
    static: bool = False

    @property
    def has_fp8_groups(self) -> bool:
        """Whether its weights are FP8 with a scale for each group or block, to which we round without Quark."""
        return self.weights == "fp8_e4m3" and self.per in ("group", "block")

    @property
    def has_integer_groups(self) -> bool:
        """Whether its weights are integers with a scale for each group, which Quark stores transposed."""
        return "int" in self.weights and self.per == "group"

    @property
    def rows_per_scale(self) -> int:
        """The height of a block, or 1 in a scheme that has no blocks."""
        if self.per == "block" and self.group_size:
            return self.group_size
        return 1


class Gpu(Frozen):
    """A file in conf/gpu/: the hardware on which a model will be served."""

    name: str
    title: str
    platform: Literal["rocm", "cuda", "cpu"]
    arch: str
    features: tuple[str, ...]
    memory_gb: float | None
    reserved_share: float = 0
    """The part of the maker's figure that programs never see."""
    bandwidth_gb_s: float | None
    sources: tuple[str, ...] = ()
    unconfirmed: tuple[str, ...] = ()

    def has_any(self, tags: tuple[str, ...] | None) -> bool:
        """Whether one of the tags is its platform, its architecture or a feature. None stands for every GPU."""
        return tags is None or not {self.platform, self.arch, *self.features}.isdisjoint(tags)


ANY_GPU = Gpu.model_construct(
    name="any GPU", title="any GPU", platform="", arch="", features=("bf16",), memory_gb=None, bandwidth_gb_s=None
)
"""It stands in where a checkpoint is measured with no GPU named. No engine's rule for a GPU applies to it."""


class Rule(Frozen):
    """One region of an engine's support matrix."""

    support: Support
    schemes: tuple[str, ...] = ("*",)
    layers: LayerKind | None = None
    gpus: tuple[str, ...] | None = None
    why: str = ""
    flags: tuple[str, ...] = ()
    """Those that `why` asks for. The serve command gets them."""
    inputs_as: str | None = None
    """For a weight-only kernel that rounds its inputs all the same, the scheme that rounds them alike."""


class Serve(Frozen):
    """The words of an engine's serve command; {model}, {tp} and {context} are filled in."""

    command: tuple[str, ...]
    kv_cache: tuple[str, ...] = ()
    speculation: tuple[str, ...] = ()
    """For a model whose draft head the engine runs."""
    context: tuple[str, ...] = ()
    tensor_parallel: tuple[str, ...] = ()
    expert_parallel: tuple[str, ...] = ()
    """In place of those, for {dp} groups of {tp} GPUs that share out the experts among all {gpus}."""
    trust_remote_code: tuple[str, ...] = ()
    text_only: tuple[str, ...] = ()
    fp32: tuple[str, ...] = ()
    listen: tuple[str, ...] = ()
    """With {host} and {port}. hyperquant starts only an engine that has these."""
    health: str = "/health"
    bench: tuple[str, ...] = ()
    """For {streams} requests of {context} tokens, {total_context} in all, with no prefix cache."""
    generator: str | None = None
    environment: dict[str, dict[str, str]] = {}
    """Variables to set, by GPU tag."""
    private: dict[str, str] = {}
    """Variables that keep a server of our own starting on loopback, with no usage reports."""


class Fp8Groups(Frozen):
    """How an engine wants the layers in fp8_block and mxfp8."""

    scale: Literal["weight_scale", "weight_scale_inv"] = "weight_scale"
    """The end of the scales' name. They multiply under either."""
    mxfp8_as_blocks: bool = False
    """Whether the config must call MXFP8's groups blocks of one row."""
    short_blocks: bool = True
    """Whether a layer's last block may be short."""
    lost_in: tuple[str, ...] = ()
    """The types of language model whose loader drops these scales."""


class Engine(Frozen):
    """A file in conf/engines/. What holds for one family alone is in that family's file."""

    name: str
    title: str
    version: str
    serve: Serve
    has_setup: bool = False
    """Whether `hyperquant setup` installs it."""
    rules: tuple[Rule, ...]
    fp8_groups: Fp8Groups = Fp8Groups()
    kv_cache: tuple[Rule, ...] = ()
    attention: tuple[Rule, ...] = ()
    online_rotation: tuple[Rule, ...] = ()
    fuses_layers: bool = False
    splits_qkv: bool = True
    """Whether it looks up q, k and v in a checkpoint's config one by one, and not by the name of its fused layer."""
    overrides_with_kv_cache: bool = True
    """Whether a layer with a KV-cache scale may have a scheme of its own."""
    expert_schemes_as_main: tuple[str, ...] = ()
    """Patterns of the schemes in which experts compute rightly only if that is the config's main scheme."""
    scales_its_cache: bool = False
    """Whether it finds the scales of any FP8 KV cache itself, and reads none from a checkpoint."""
    architectures: tuple[str, ...] = ()
    """The only classes in config.json's `architectures` that it serves; none means any."""
    drafts: tuple[str, ...] = ()
    """The types of language model from whose draft head it can speculate."""
    with_copied_mamba_groups: tuple[str, ...] = ("*",)
    """Patterns of the schemes in which Mamba's input layer loads where `tp` does not divide its groups."""
    kv_projections: tuple[str, ...] = ()
    """The only projections whose KV-cache scales it reads; none means any."""
    kv_scales_in: tuple[str, ...] | None = None
    """The only models whose KV-cache scales it reads, by their `full_type`; None means any."""
    rejected_schemes: dict[str, tuple[str, ...]] = {}
    """As in a family's file, for layers of these names in any family."""
    unmixed_expert_schemes: tuple[str, ...] = ()
    """Patterns of the schemes in which experts load only if every other layer's scheme matches one of them too."""
    unloadable: dict[str, str] = {}
    """Patterns of the `full_type` of models that it cannot load at all, each with the reason."""
    through_transformers: tuple[str, ...] = ()
    """Patterns of the `full_type` of models that it has no class for, and builds from transformers' code."""
    loads_through_transformers: bool = True
    """Whether those models load in this format."""
    quantized_head: bool = False
    quantized_routers: bool = False
    reordered_groups: bool = True
    """Whether it takes compressed-tensors' `actorder: group`."""
    fused_names: dict[str, str] = {}
    """The fused layers whose scheme it finds only under their own name, each by one of its projections."""
    without_family_facts: tuple[str, ...] = ()
    """The keys in the families' files that hold only for its loader of Quark checkpoints."""
    format_name: str | None = None
    """The format whose own rules these are, if they are one's. See `loader`."""


class FormatEntry(Frozen):
    """A format's entry in conf/formats.yaml, which explains each key."""

    name: str
    title: str
    export: str
    engines: tuple[str, ...]
    schemes: tuple[str, ...]
    aliases: dict[str, str] = {}
    in_words: tuple[str, ...] = ()
    advice: str
    recipes: dict[str, str] = {}
    more_faithful: dict[str, tuple[str, ...]] = {}
    lacks: tuple[str, ...] = ()
    needs: str | None = None
    suffix: str | None = None
    reads_files: bool = False
    source_copies: int = 0
    whole_model: bool = False
    shares_work: bool = False
    own_rules: bool = False
    online_rotation: bool = False
    in_our_schemes: bool = False
    size_margin: float | None = None
    maker: str
    tag: str


class NamedDataset(Frozen):
    """A data set on the hub that has a short name in conf/datasets.yaml."""

    path: str
    subset: str | None = None
    column: str
    joined: bool = False
    splits: dict[str, str]


@cache
def schemes() -> dict[str, Scheme]:
    """The schemes that the executor rounds to, by name."""
    return {name: Scheme(**fields) for name, fields in read_conf("schemes")["schemes"].items()}


def schemes_among(names: Iterable[str | None]) -> list[Scheme]:
    """The schemes with these names. Other names, such as GGUF's types, are passed over."""
    return [schemes()[name] for name in names if name in schemes()]


def name_of(scheme: Scheme | None) -> str | None:
    """The scheme's name in conf/schemes.yaml, or None if it is not there."""
    return next((name for name, known in schemes().items() if known == scheme), None)


@cache
def formats() -> dict[str, FormatEntry]:
    """Every format of export, by name. The first is the default."""
    entries = {}
    for name, written in read_conf("formats").items():
        fields = dict(written)
        if isinstance(fields["schemes"], str):
            table = read_conf(fields["schemes"])
            fields["schemes"] = list(table["schemes"])
            fields["aliases"] = dict(table["aliases"])
            for preset, scheme in read_conf("other_tools")["presets"].items():
                if scheme in table["schemes"] and preset.lower() not in table["schemes"]:
                    fields["aliases"][preset.lower()] = scheme
        entries[name] = FormatEntry(name=name, **fields)
    return entries


def scheme_names() -> tuple[list[str], dict[str, str]]:
    """The names of all formats' schemes, and their aliases, each with the name that it stands for."""
    names: list[str] = []
    aliases: dict[str, str] = {}
    for entry in formats().values():
        names += entry.schemes
        aliases |= entry.aliases
    return list(dict.fromkeys(names)), aliases


def default_format() -> FormatEntry:
    """The format of a recipe that asks for none."""
    return next(iter(formats().values()))


def format_for(export: str, scheme: str | None) -> FormatEntry:
    """The format that a recipe's `export.format` asks for. Where two share that word, the scheme tells them apart."""
    candidates = [entry for entry in formats().values() if entry.export == export]
    return next((entry for entry in candidates if scheme in entry.schemes), candidates[0])


def format_of_scheme(scheme: str) -> FormatEntry:
    """The first format that has this scheme."""
    for entry in formats().values():
        if scheme in entry.schemes:
            return entry
    raise KeyError(scheme)


def format_of_engine(engine_name: str) -> FormatEntry:
    """The first format that this engine loads."""
    for entry in formats().values():
        if engine_name in entry.engines:
            return entry
    raise KeyError(engine_name)


def algorithm_stages() -> dict[str, list[str]]:
    """The algorithms' names by stage, in the order in which they run."""
    return {stage: list(names) for stage, names in read_conf("algorithms")["stages"].items()}


def algorithms() -> list[str]:
    """The algorithms' names, in the order in which they run."""
    return list(declarations())


def algorithm_aliases() -> dict[str, str]:
    """Other names for algorithms, each with the name that it stands for."""
    return dict(read_conf("algorithms")["aliases"])


def gpus() -> list[Gpu]:
    """Every GPU profile."""
    return [Gpu(**read_conf(f"gpu/{name}")) for name in names_in("gpu")]


@cache
def engine(name: str) -> Engine:
    """The engine whose file has this name."""
    return Engine(**read_conf(f"engines/{name}"))


@cache
def loader(engine_name: str, format_name: str) -> Engine:
    """The engine as it loads this format, which may have rules of its own in conf/engines/<format>/."""
    entry = formats()[format_name]
    if not entry.own_rules or engine_name not in entry.engines:
        return engine(engine_name)
    fields = read_conf(f"engines/{engine_name}") | read_conf(f"engines/{format_name}/{engine_name}")
    return Engine(**fields, format_name=format_name)


def datasets() -> dict[str, NamedDataset]:
    """The hub's data sets that have a short name."""
    return {name: NamedDataset(**fields) for name, fields in read_conf("datasets").items()}


class Declaration(Frozen):
    """What an algorithm needs, and which schemes it suits."""

    paper: str
    needs_text: bool = False
    """Whether it learns from the calibration text."""
    passes: int = 0
    """About how many forward passes of that text would take as long as its own work on it does."""
    needs_hessians: bool = False
    """Whether it holds a square matrix for each layer's input."""
    balances_experts: bool = False
    """Whether it moves factors out of the norm before a block's experts."""
    pools_experts: bool = False
    """Whether each expert's first layers also learn from the tokens of the whole block."""
    needs_source_activations: bool = False
    """Whether it also sees what the unquantized model would feed each block."""
    needs_gradients: bool = False
    """Whether it is given the gradient at each block's output, for which the text goes through the source and back."""
    needs_family: bool = False
    """Whether it moves factors between layers, for which a file in conf/families/ must say how they connect."""
    is_optional: bool = False
    """Whether a model with no family goes on without it, with a warning, instead of being refused."""
    needs_algorithm: str | None = None
    """A later algorithm that it only prepares for."""
    balances_powers: bool = False
    """Whether it scales channels by `balancing_factors`, which a search then allows for in its estimates."""
    rotates: bool = False
    """Whether it rotates the residual stream, and so changes the embedding and the head too."""
    rotates_inputs: bool = False
    """Whether the engine must rotate layers' inputs for it. It is left out, with a warning, where none can."""
    suits_two_stages: bool = False
    """Whether it suits all schemes whose scales have scales of their own."""
    suits_nvfp4: bool = False
    """Whether it suits nvfp4, though not int4_fp8."""
    rounds_with_quark: bool = False
    """Whether it calls Quark's quantizers, which fp8_block and mxfp8 do not use."""
    can_be_shared: bool = False
    """Whether it can work on part of a block's layers and of the samples, so that workers can share it.

    Such an algorithm adds up over samples, so it also takes samples of several lengths.
    """
    unsuited_weights: tuple[str, ...] = ()
    """The types of weights that it cannot round to."""

    def why_unsuited(self, scheme: Scheme) -> str | None:
        """What the scheme has that this algorithm cannot work with, or None if it suits it."""
        suits_its_stages = self.suits_two_stages or (self.suits_nvfp4 and scheme.weights == "fp4")
        if scheme.two_stage and not suits_its_stages:
            return "two stages of scales"
        if scheme.has_fp8_groups and self.rounds_with_quark:
            return "scales that Quark does not compute"
        if scheme.weights in self.unsuited_weights:
            return f"{scheme.weights} weights"
        return None


@cache
def declarations() -> dict[str, Declaration]:
    """Each algorithm's declaration, by its name."""
    stages = read_conf("algorithms")["stages"].values()
    return {name: Declaration(**fields) for stage in stages for name, fields in stage.items()}
