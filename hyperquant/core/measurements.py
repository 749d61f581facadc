"""What was measured of an export, as `result.json` has it. A key keeps its name and meaning; new keys need defaults."""

import operator
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

KV_CACHE = "KV cache"
"""The `layers` of the loss that comes from rounding keys and values."""


class Record(BaseModel):
    """The base of each part of a result. It keeps unknown keys, which a newer version may have written."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class PartFidelity(Record):
    """The fidelity on a part of the text."""

    samples: int
    tokens: int
    kl: float
    kl_interval: tuple[float, float] | None
    top1: float


class KindFidelity(PartFidelity):
    """The fidelity on the samples of one kind of text, such as code."""

    kind: str

    @property
    def label(self) -> str:
        return self.kind


class PositionFidelity(PartFidelity):
    """The fidelity on the tokens that have from `first` to `last` tokens before them in their sample."""

    first: int
    last: int

    @property
    def label(self) -> str:
        return f"{self.first:,} to {self.last:,}"


class TemplateShare(Record):
    """The fidelity on the tokens that the chat template wrote, and on all the others."""

    tokens: int
    kl: float
    kl_elsewhere: float
    source_perplexity_elsewhere: float
    export_perplexity_elsewhere: float


class NextToken(Record):
    """A model's first choice at one place."""

    token: str
    probability: float


class Disagreement(Record):
    """A place where the two models' predictions are far apart. The user's own text is quoted only on request."""

    kind: str | None
    sample: str | None = Field(default=None, exclude_if=operator.not_)
    """Where the sample comes from, such as "row 12"."""
    position: int | None = Field(default=None, exclude_if=operator.not_)
    """How many of its tokens come before the place."""
    context: str | None
    kl: float
    source: NextToken | None
    export: NextToken | None


class DraftAgreement(Record):
    """The share of tokens at which a model's draft head has made the same first choice as the model itself."""

    tokens: int
    source: float
    export: float


class WorstSample(Record):
    """The sample with the highest mean KL divergence."""

    sample: str
    """Where it comes from, such as "row 12"."""
    tokens: int
    kl: float


class Sinks(Record):
    """Counts of different first tokens. A prompt is ruined if the attention sink of its first token does not form."""

    tried: int
    formed: int
    """Those that the source makes a sink."""
    lost: int
    """Those of the source's sinks that have under half of their size in the export."""
    lost_in_most_prompts: bool
    """Whether BOS or the chat template's first token is among the lost."""


class Rerouted(Record):
    """The share of the source's choices of an expert in one block that the export does not make."""

    block: int
    share: float


class Fidelity(Record):
    """How closely the export's predictions follow the source's on the evaluation text."""

    text: str | None = None
    tokens: int = 0
    """How many tokens were graded, which are those that a served model predicts."""
    ungraded_tokens: int = Field(default=0, exclude_if=operator.not_)
    """How many more were fed: the chat template's own, and the prompts in chats."""
    samples_digest: str | None = Field(default=None, exclude_if=lambda digest: digest is None)
    """Tells parts of one text apart."""
    kl: float | None = None
    """The mean KL divergence of the export's next-token distribution from the source's, in nats."""
    top1: float | None = None
    """The share of tokens at which both models' first choice is the same."""
    source_perplexity: float | None = None
    export_perplexity: float | None = None
    samples: int | None = Field(default=None, exclude_if=operator.not_)
    kl_interval: tuple[float, float] | None = Field(default=None, exclude_if=operator.not_)
    """At 95%, for other samples of such text."""
    kinds: tuple[KindFidelity, ...] = Field(default=(), exclude_if=operator.not_)
    """Only the built-in text has them."""
    positions: tuple[PositionFidelity, ...] = Field(default=(), exclude_if=operator.not_)
    """Only long samples have them."""
    template: TemplateShare | None = Field(default=None, exclude_if=operator.not_)
    draft: DraftAgreement | None = Field(default=None, exclude_if=operator.not_)
    disagreements: tuple[Disagreement, ...] = Field(default=(), exclude_if=operator.not_)
    worst_sample: WorstSample | None = Field(default=None, exclude_if=operator.not_)
    sinks: Sinks | None = Field(default=None, exclude_if=operator.not_)
    rerouted: tuple[Rerouted, ...] = Field(default=(), exclude_if=operator.not_)

    @property
    def loses_sinks(self) -> bool:
        """Return whether some first token is an attention sink in the source, and none in the export."""
        return bool(self.sinks and self.sinks.lost)


class Loss(Record):
    """An estimate of the part of the KL divergence that one group of layers causes."""

    block: int | None
    """It is None for the head."""
    role: str
    layers: str
    weights: int
    kl: float
    standard_error: float
    kl_in: dict[str, float] = Field(default={}, exclude_if=operator.not_)
    """What they would cause in each of some wider schemes."""


class Remedy(Record):
    """The override that should win back the most KL divergence for the fewest bytes."""

    scheme: str | None
    """None leaves the layers unquantized."""
    groups: tuple[tuple[int | None, str, str], ...]
    """The `block`, `role` and `layers` of each loss that it mends."""
    override: str
    command: str
    extra_bytes: int
    kl_gain: float
    """An estimate."""


class Losses(Record):
    """Where the KL divergence comes from, or why that is `unavailable`."""

    unavailable: str | None = None
    tokens: int = 0
    traced_kl: float | None = None
    """What the groups added up to on those tokens, before they were scaled to the measured KL divergence."""
    groups: tuple[Loss, ...] = ()
    remedy: Remedy | None = None


class Recovery(Record):
    """One metric of one lm-eval task, for the source and for the export."""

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
    backend: str | None = Field(default=None, exclude_if=lambda name: name is None)
    """Where both models ran the task. It is None for perplexity, or if it is not known."""
    chat_template: bool | None = Field(default=None, exclude_if=lambda is_used: is_used is None)
    batch_size: int | None = Field(default=None, exclude_if=lambda size: size is None)
    """Only a task that ran in transformers has one."""

    @property
    def label(self) -> str:
        """Return the task and the metric as reports name them, with the filter if there is one."""
        if self.filter == "none":
            return f"{self.task} {self.metric}"
        return f"{self.task} {self.metric} ({self.filter})"


class Load(Record):
    """The requests that a benchmark sends to a server."""

    input_len: int
    output_len: int
    concurrency: int
    requests: int
    seed: int


class Throughput(Record):
    """How fast one server answered a load.

    TTFT is the time to the first token, and TPOT the time for each one after it.
    """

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
    """The throughput of the source and of the export under one load."""

    source: Throughput
    export: Throughput
    speed_up: float | None
    """In output tokens a second. It would mislead where requests failed, and is then None."""

    @classmethod
    def of(cls, load: Load, source: Throughput, export: Throughput) -> "SpeedPoint":
        """Return the point for two measurements under `load`, with their speed-up worked out."""
        speed_up = None
        has_failures = source.failed or export.failed
        if source.output_tokens_per_second and not has_failures:
            speed_up = export.output_tokens_per_second / source.output_tokens_per_second
        return cls(**load.model_dump(), source=source, export=export, speed_up=speed_up)


class Answer(Record):
    """What the source and the export replied to one prompt."""

    prompt: str
    source: str
    export: str


class AnswerFault(Record):
    """How many answers of each model have one fault, among the `prompts` whose answers can have it."""

    fault: str
    prompts: int
    source: int
    export: int
    interval: tuple[float, float]
    """At 95%, for the export's share less the source's."""
    missed: bool


class AnswerLength(Record):
    """Each model's mean number of tokens in an answer."""

    source: float
    export: float
    interval: tuple[float, float] | None
    """At 95%, for the export's over the source's."""
    missed: bool


class Answers(Record):
    """The form of what both models answered to the same prompts."""

    prompts: int
    file: str | None
    """It is None for the built-in prompts."""
    most_tokens: int
    backends: tuple[str, str]
    """Where the source and the export ran."""
    faults: tuple[AnswerFault, ...]
    length: AnswerLength
    pairs: tuple[Answer, ...]

    @property
    def any_fault(self) -> AnswerFault:
        """Return the row that counts the answers with any fault."""
        return self.faults[-1]

    @property
    def missed(self) -> bool:
        """Return whether the export's answers are clearly worse."""
        return self.length.missed or any(row.missed for row in self.faults)


class ServerFigures(Record):
    """Mean absolute differences in the log-probability of a text's tokens, in nats."""

    tokens: int
    server_from_export: float
    server_from_source: float
    export_from_source: float
    noise: float
    """How far the export moves when the last bits of its input do."""
    limit: float
    """The most that `server_from_export` may be."""
    least_from_source: float
    """The least that `server_from_source` may be."""
    error_shown: float
    """The share of the export's own departure from the source that the server's has too."""
    least_error_shown: float


class ServerCheck(Record):
    """Whether a running server computes the export. It has no `figures` if it gives no log-probabilities."""

    holds: Literal["export", "source", "other", "unknown"]
    figures: ServerFigures | None = None
    answers: Answers | None = None
    """Those of a server whose model is unknown, which therefore say nothing of the export."""

    @property
    def failed(self) -> bool:
        return self.holds in ("source", "other") or bool(self.answers and self.answers.missed)


class Speed(Record):
    """A serving benchmark of the source and the export."""

    engine: str
    generator: str
    answers: tuple[Answer, ...]
    points: tuple[SpeedPoint, ...]

    @property
    def peak(self) -> SpeedPoint:
        """Return the point at which the export is fastest."""
        return max(self.points, key=lambda point: point.export.output_tokens_per_second)
