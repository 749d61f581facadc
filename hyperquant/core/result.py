"""`result.json`. A key keeps its name and meaning; new keys need defaults."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Status = Literal["done", "skipped", "failed", "gate_missed"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class Size(Record):
    """Of the weight files."""

    source_bytes: int | None = None
    export_bytes: int | None = None


class Calibrated(Record):
    """What was really fed to the model."""

    dataset: str | None = None
    samples: int = 0
    tokens: int = 0


class Fidelity(Record):
    text: str | None = None
    tokens: int = 0
    samples_digest: str | None = Field(default=None, exclude_if=lambda digest: digest is None)
    """Tells parts of one text apart."""
    kl: float | None = None
    """The mean KL divergence of the export's next-token distribution from the source's, in nats."""
    top1: float | None = None
    """The share of tokens at which both models' first choice is the same."""
    source_perplexity: float | None = None
    export_perplexity: float | None = None


class Recovery(Record):
    task: str
    metric: str
    filter: str
    group: str | None = None
    """The group, if any, that is judged in this task's place."""
    higher_is_better: bool
    samples: int
    source: float
    quantized: float
    recovery_percent: float | None
    interval_percent: tuple[float, float] | None
    lost: int | None
    gained: int | None
    gated: bool = True
    missed: bool = False
    verdict: Literal["kept", "lost", "unsure"] | None = None
    """Where the whole interval lies against the gate."""

    @property
    def label(self) -> str:
        return f"{self.task} {self.metric}" + f" ({self.filter})" * (self.filter != "none")


class Load(Record):
    input_len: int
    output_len: int
    concurrency: int
    requests: int
    seed: int


class Throughput(Record):
    """TTFT is the time to the first token, and TPOT the time for each one after it."""

    completed: int
    failed: int
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    ttft_median_ms: float
    ttft_p99_ms: float
    tpot_median_ms: float
    tpot_p99_ms: float


class SpeedPoint(Load):
    source: Throughput
    export: Throughput
    speed_up: float | None
    """In output tokens a second. It would mislead where requests failed, and is then None."""

    @classmethod
    def of(cls, load: Load, source: Throughput, export: Throughput) -> "SpeedPoint":
        is_fair = source.output_tokens_per_second and not (source.failed or export.failed)
        speed_up = export.output_tokens_per_second / source.output_tokens_per_second if is_fair else None
        return cls(**load.model_dump(), source=source, export=export, speed_up=speed_up)


class Answer(Record):
    prompt: str
    source: str
    export: str


class Speed(Record):
    engine: str
    generator: str
    answers: tuple[Answer, ...]
    points: tuple[SpeedPoint, ...]

    @property
    def peak(self) -> SpeedPoint:
        """The load under which the export is fastest."""
        return max(self.points, key=lambda point: point.export.output_tokens_per_second)


class Choice(Record):
    """A mixture of schemes. Its KL divergence is an estimate, unless it was made and measured."""

    export_bytes: int
    kl: float


class Sensitivity(Record):
    """Of layers that share one scheme."""

    block: int
    layers: str
    chosen: str | None
    kl: dict[str, float]
    """By scheme, an estimate of what these layers alone add."""


class Search(Record):
    goal: str
    max_kl: float | None
    max_gb: float | None
    max_bytes: int | None
    """What `max_gb` and the GPUs left for the search."""
    tokens: int
    frontier: tuple[Choice, ...]
    trials: tuple[Choice, ...]
    sensitivity: tuple[Sensitivity, ...]


class Result(Record):
    format: Literal[1] = 1
    status: Status
    model_path: str | None = None
    """What to serve: the export, or the source when the job was skipped."""
    error: str | None = None
    skip_reason: str | None = None
    warnings: tuple[str, ...] = ()
    run_folder: str
    recipe: str
    scheme: str | None
    model: str | None
    revision: str | None = None
    gpu: str
    engine: str
    tp: int
    context: int | None = None
    allow_emulated: bool = False
    serve_command: str | None = None
    size: Size = Size()
    calibration: Calibrated = Calibrated()
    fidelity: Fidelity = Fidelity()
    recovery: tuple[Recovery, ...] = ()
    search: Search | None = None
    speed: Speed | None = None
    shares_export_with: str | None = None
    layer_errors: dict[str, float] = {}
    seconds: dict[str, float] = {}
    versions: dict[str, str] = {}

    @property
    def exit_code(self) -> int:
        return {"done": 0, "skipped": 0, "failed": 3, "gate_missed": 4}[self.status]
