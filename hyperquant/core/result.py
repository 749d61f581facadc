"""`result.json`: what a job did, and how it ended. A key keeps its name and meaning; new keys need defaults."""

import operator
from typing import Literal

from pydantic import Field

from hyperquant.core.cache import digest
from hyperquant.core.errors import Problem, RunError
from hyperquant.core.measurements import Answers, Fidelity, Losses, Record, Recovery, ServerCheck, Speed

Status = Literal["done", "skipped", "failed", "gate_missed"]


class Size(Record):
    """The size of the weight files, before and after quantization."""

    source_bytes: int | None = None
    export_bytes: int | None = None


class Calibrated(Record):
    """The calibration text that was really fed to the model."""

    dataset: str | None = None
    samples: int = 0
    tokens: int = 0
    general_samples: int = Field(default=0, exclude_if=operator.not_)
    """How many samples of the built-in text were added to the `dataset`'s. The counts above include them."""
    sink_samples: int = Field(default=0, exclude_if=operator.not_)
    """How many samples of a few tokens were fed besides, to keep the attention sinks."""


class TextFed(Record):
    """How a text was read, so that a user can see that the right part of it was taken. No model card shows it."""

    purpose: str
    column: str | None
    first_sample: str | None
    """Its start, decoded from the tokens that the model was fed. The user's own text is quoted only on request."""


class Choice(Record):
    """A mixture of schemes. Its KL divergence is an estimate, unless it was made and measured."""

    export_bytes: int
    kl: float


class Sensitivity(Record):
    """What quantization costs in a group of layers that share one scheme."""

    block: int
    layers: str
    chosen: str | None
    kl: dict[str, float]
    """By scheme, an estimate of what these layers alone add."""


class Search(Record):
    """What the search for a goal tried and found."""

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
    """All that a run reports, as it is stored in `result.json`."""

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
    """A hub id, or the name of a folder."""
    checkpoint: str | None = Field(default=None, exclude_if=operator.not_)
    """The hub id or the folder's name of a checkpoint that was quantized elsewhere. It stays at `model_path`."""
    model_key: str | None = Field(default=None, exclude_if=operator.not_)
    """A digest that tells two folders of one name apart."""
    revision: str | None = None
    base_model: str | None = Field(default=None, exclude_if=lambda name: name is None)
    base_revision: str | None = Field(default=None, exclude_if=lambda name: name is None)
    """If `model` is an adapter, these two name the model that it was merged into."""
    gpu: str
    gpu_profile: dict[str, object] | None = Field(default=None, exclude_if=lambda profile: profile is None)
    """The GPU's profile, if it is not a shipped one, so that `evaluate` and `bench` need no --config-dir."""
    engine: str
    tp: int
    context: int | None = None
    allow_emulated: bool = False
    emulated: bool | None = Field(default=None, exclude_if=lambda is_emulated: is_emulated is None)
    """Whether the engine only emulates some of it on this GPU. None means that it is not known."""
    serve_command: str | None = None
    size: Size = Size()
    calibration: Calibrated = Calibrated()
    fidelity: Fidelity = Fidelity()
    losses: Losses | None = Field(default=None, exclude_if=operator.not_)
    recovery: tuple[Recovery, ...] = ()
    answers: Answers | None = Field(default=None, exclude_if=operator.not_)
    server: ServerCheck | None = Field(default=None, exclude_if=operator.not_)
    """It is of the last evaluation alone, and leaves the `status` as it is, since the export is not at fault."""
    search: Search | None = None
    speed: Speed | None = None
    shares_export_with: str | None = None
    layer_errors: dict[str, float] = {}
    seconds: dict[str, float] = {}
    versions: dict[str, str] = {}
    texts: tuple[TextFed, ...] = ()
    evidence_is_text_only: bool = False
    """Whether the model also reads images or sound, which no measurement covers."""
    largest_activation: float | None = None
    overflows_fp16: bool = False
    """Whether that is past FP16's range, on a GPU that has no BF16."""
    recipe_to_try: str | None = None
    """A shipped recipe that should be more faithful on this GPU, if the fidelity is weak or sinks are lost."""
    format_to_try: str | None = Field(default=None, exclude_if=operator.not_)
    """The recipe.export.format to give with that recipe, unless it is the recipe's own."""
    overrides_to_try: tuple[str, ...] = Field(default=(), exclude_if=operator.not_)
    """The overrides to give with it too, which keep the choice of layers that the run made."""
    override_for_sinks: str | None = Field(default=None, exclude_if=operator.not_)
    """If sinks are lost, an override that keeps the weights' bytes and gives their activations more bits."""
    files_left_out: tuple[str, ...] = ()
    """The source's files that were not copied into the export."""
    source_checksums: dict[str, str] = {}
    export_checksums: dict[str, str] = {}
    """These two hold the files as they were when the export was verified."""
    export_files: tuple[str, ...] = Field(default=(), exclude_if=operator.not_)
    """All that the job wrote into model/, and so all that a later job may remove."""
    recipe_key: str | None = Field(default=None, exclude_if=operator.not_)
    """A digest of the recipe's keys that made the weights, which shows whether recipe.yaml has been edited."""
    changed_since_verified: tuple[str, ...] = ()
    """The export's files that had changed when it was last measured."""
    unfinished: Literal["evaluation", "benchmark"] | None = None
    """The stage that is still to come, if the job is running or was stopped. It is None after a real failure."""
    job_key: str | None = None
    """A digest of the request, the source and the text, by which the same command knows its own unfinished run."""

    @property
    def shown_answers(self) -> Answers | None:
        """Return the answers that reports show, which are a server's if nothing else could judge it."""
        return (self.server and self.server.answers) or self.answers

    @property
    def which_model(self) -> str:
        """Return a value that is the same for all runs of one hub model, or of one folder."""
        return self.model_key or digest(self.model)

    @property
    def exit_code(self) -> int:
        """Return the command's exit code for this status, or for a server that failed its check."""
        if self.server and self.server.failed and self.status == "done":
            return 4
        return {"done": 0, "skipped": 0, "failed": 3, "gate_missed": 4}[self.status]


class FailedRun(RunError):
    """The error of a run that has started, whose `result` tells how far it had come."""

    def __init__(self, *problems: Problem, result: Result | None = None) -> None:
        super().__init__(*problems)
        self.result = result
