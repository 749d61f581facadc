"""What hyperquant knows about schemes, GPUs, engines, data sets and model families, read from conf/."""

from functools import cache
from typing import Literal

from hyperquant.config.base import Frozen
from hyperquant.core.conf import names_in, read_conf

Support = Literal["native", "weight-only", "emulated", "unsupported"]
LayerKind = Literal["dense", "experts"]


class Scheme(Frozen):
    weights: Literal["fp8_e4m3", "int8", "int4", "uint4", "fp4", "fp6_e2m3", "fp6_e3m2"]
    per: Literal["tensor", "channel", "group"]
    group_size: int | None = None
    scale: Literal["float", "e8m0", "e5m3", "e4m3"] = "float"
    two_stage: bool = False
    activations: str | None = None
    static: bool = False


class Gpu(Frozen):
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
        return tags is None or not {self.platform, self.arch, *self.features}.isdisjoint(tags)


class Rule(Frozen):
    """One region of an engine's support matrix."""

    support: Support
    schemes: tuple[str, ...] = ("*",)
    layers: LayerKind | None = None
    gpus: tuple[str, ...] | None = None
    why: str = ""


class Serve(Frozen):
    """The words of an engine's serve command; {model}, {tp} and {context} are filled in."""

    command: tuple[str, ...]
    kv_cache: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    tensor_parallel: tuple[str, ...] = ()
    trust_remote_code: tuple[str, ...] = ()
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


class Engine(Frozen):
    name: str
    title: str
    version: str
    formats: tuple[str, ...] = ("safetensors",)
    serve: Serve
    rules: tuple[Rule, ...]
    kv_cache: tuple[Rule, ...] = ()
    attention: tuple[Rule, ...] = ()
    fuses_layers: bool = False
    kv_layers: tuple[str, ...] = ()
    """The only projections whose KV-cache scales it reads; none means any."""
    # The model types for which each of these holds; "*" means all.
    quantized_head: tuple[str, ...] = ()
    quantized_routers: tuple[str, ...] = ()
    no_kv_scales: tuple[str, ...] = ()
    rejected_tensors: dict[str, tuple[str, ...]] = {}
    """By model type, patterns of names that other tools write and the loader dies on."""


class Format(Frozen):
    title: str
    engine: str
    advice: str
    schemes: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    needs: str | None = None


class NamedDataset(Frozen):
    path: str
    subset: str | None = None
    column: str
    joined: bool = False
    splits: dict[str, str]


class Family(Frozen):
    model_types: tuple[str, ...]
    mixer_norm: str
    mlp_norm: str
    rotates: bool


@cache
def schemes() -> dict[str, Scheme]:
    return {name: Scheme(**fields) for name, fields in read_conf("schemes")["schemes"].items()}


@cache
def formats() -> dict[str, Format]:
    return {name: Format(**fields) for name, fields in read_conf("formats").items()}


def schemes_of(format_name: str) -> list[str]:
    tables = {"safetensors": schemes(), "gguf": read_conf("gguf")["types"]}
    return list(tables.get(format_name) or formats()[format_name].schemes)


def gpus() -> list[Gpu]:
    return [Gpu(**read_conf(f"gpu/{name}")) for name in names_in("gpu")]


@cache
def engine(name: str) -> Engine:
    return Engine(**read_conf(f"engines/{name}"))


def datasets() -> dict[str, NamedDataset]:
    return {name: NamedDataset(**fields) for name, fields in read_conf("datasets").items()}


def family_of(model_type: str) -> Family | None:
    return next((Family(**f) for f in read_conf("families") if model_type in f["model_types"]), None)
