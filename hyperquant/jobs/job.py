"""The state of a run as far as it has come, and its record in the run's folder."""

import platform
import re
import traceback
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Final

from hyperquant.config import gpu_profiles
from hyperquant.config.digests import Digests
from hyperquant.config.first_line import command_of
from hyperquant.config.schema import Request
from hyperquant.core.diagnosis import WORK_IN_A_LOG, explain
from hyperquant.core.errors import HyperquantError, Problem, RequestError
from hyperquant.core.files import files_under, is_disk_full, write_whole
from hyperquant.core.locations import absolute
from hyperquant.core.measurements import Speed
from hyperquant.core.private import for_sharing, last_name
from hyperquant.core.progress import Progress
from hyperquant.core.result import FailedRun, Result
from hyperquant.core.run_files import RECIPE, REPORT, RESULT, export_of, read_result
from hyperquant.formats.findings import FaultyExport
from hyperquant.jobs.folder import RunFolder, servable
from hyperquant.jobs.migration import open_recipe
from hyperquant.jobs.provenance import changed_in_export, export_checksums, recipe_key
from hyperquant.jobs.saved_recipe import SavedRecipe
from hyperquant.model.checkpoint import Checkpoint, SourceChanged, UnsoundSource
from hyperquant.model.files import CARD
from hyperquant.model.locate import is_hub_id
from hyperquant.planning import advice
from hyperquant.planning.inputs import digests_of, model_digests
from hyperquant.report.card import model_card
from hyperquant.report.page import run_page
from hyperquant.serve.command import serve_command

_LARGEST_FP16 = 65504
_LIBRARIES = ("hyperquant", "amd-quark", "torch", "transformers", "lm-eval", "hydra-core")


class Job:
    """One run: its request, its folder, and its result so far."""

    def __init__(
        self, request: Request, folder: RunFolder, progress: Progress, source: Checkpoint | None = None
    ) -> None:
        self.request: Final = request
        self._made_by = request
        """What gives the run's model again. After a search, it has the schemes that were found, and no goal."""
        self.source = source
        self._earlier_recipe: SavedRecipe | None = None
        self._had_scores = False
        self._digests: Digests | None = None
        self.folder = folder
        self.progress = progress
        self.result = _blank_result(request, folder)

    @property
    def export(self) -> Path:
        """The folder of the run's model, which for a checkpoint that was quantized elsewhere is its own."""
        return export_of(self.result, self.folder.path)

    def note_inputs(self) -> Digests:
        """Takes the digests of the job's texts and tasks, once: a log may well grow while the job runs."""
        if self._digests is None:
            self._digests = digests_of(self.request)
        return self._digests

    def note(self, **fields: Any) -> None:
        """Sets these fields of the result, without writing it."""
        shown = {"warnings": tuple(self.progress.warnings), "seconds": dict(self.progress.seconds)}
        self.result = self.result.model_copy(update=shown | fields)

    def continue_from(self, earlier: Result) -> None:
        """Takes up the result that the folder holds already. The folder may have moved since."""
        self.progress.warnings, self.progress.seconds = list(earlier.warnings), dict(earlier.seconds)
        self._earlier_recipe = open_recipe(self.folder.path, earlier)
        self._had_scores = bool(earlier.recovery)
        self.result = earlier
        self.note(
            run_folder=str(self.folder.path),
            changed_since_verified=changed_in_export(earlier, self.export),
            **self._model_fields(self.export),
        )

    def changes_since_earlier_run(self) -> list[str]:
        """A warning for each way in which this job measures otherwise than the run that it has taken up."""
        assert self._earlier_recipe is not None
        return list(self._as_requested().changes_since(self._earlier_recipe, self._had_scores))

    def advise(self) -> None:
        """Draws from the measurements what they mean on this job's GPU."""
        warning = overflow_warning(self.result)
        overflows = warning is not None and not self.request.gpu.has_any(("bf16",))
        if warning and overflows:
            self.progress.warn(warning)
        better = in_format = for_sinks = None
        kept: tuple[str, ...] = ()
        fidelity = self.result.fidelity
        is_weak = advice.fidelity_tier(fidelity.kl) in advice.WEAK_TIERS or fidelity.loses_sinks
        # Another recipe would drop a search's goal.
        if is_weak and self.request.recipe.scheme and not self.result.search:
            for_sinks = advice.override_for_sinks(self.request) if fidelity.loses_sinks else None
            kept = advice.overrides_to_try(self.request.recipe)
            better = advice.recipe_to_try(self.request)
            in_format = advice.format_to_try(self.request, better)
        self.note(recipe_to_try=better, format_to_try=in_format, overrides_to_try=kept, overflows_fp16=overflows)
        self.note(override_for_sinks=for_sinks)
        if overflows:
            self.note(**self._model_fields(self.export))

    def publish(self, made_by: Request | None = None) -> None:
        """Makes the verified draft the run's model. `made_by` is what gives it again, unless that is the request."""
        self._made_by = made_by or self.request
        draft = self.folder.draft
        self.note(recipe_key=recipe_key(self._made_by.recipe), export_files=tuple(sorted({CARD, *files_under(draft)})))
        fields = {
            **self._model_fields(draft),
            "error": "The evaluation did not finish. The same command goes on with it.",
            "unfinished": "evaluation",
        }
        saved = self._saved()
        result = self._as_stored(saved).model_copy(update=fields)
        self._write_card(result, saved, draft, earlier=self.folder.model / CARD)
        self.folder.publish(self._files(result, saved))
        self.note(**fields)

    def adopt(self, checkpoint: Checkpoint, title: str) -> None:
        """Makes a checkpoint that was quantized elsewhere the run's model. It stays where it is, and as it is."""
        assert checkpoint.folder is not None
        self.note(checkpoint=last_name(checkpoint.name), scheme=title, model_path=str(checkpoint.folder))
        self.note(export_checksums=export_checksums(self.export), **self._model_fields(self.export))

    def publish_without_model(self) -> None:
        """Puts the run of such a checkpoint in the place of any earlier one, once it is known that it can be run."""
        self.note(error="The evaluation did not finish. `hyperquant evaluate` goes on with it, given this run.")
        self.folder.begin_work(None)
        saved = self._saved()
        self.folder.publish(self._files(self._as_stored(saved), saved))

    def record(self, **fields: Any) -> None:
        """Sets these fields, and writes the result, the report and the model card."""
        self.note(**fields)
        saved = self._saved()
        if self.result.recipe_key:
            # `evaluate` may have been given a copy of the source, which the recipe then names.
            self.note(recipe_key=recipe_key(saved.recipe))
        self.result = self._as_stored(saved)
        # A failure is no reason to lose what an earlier run left here.
        if self.result.status == "failed" and self.folder.holds_earlier_run:
            return
        if self.result.model_path == str(servable(self.folder.model)):
            self._write_card(self.result, saved, self.folder.model)
        self.folder.record(self._files(self.result, saved))

    def record_speed(self, speed: Speed) -> None:
        """The recipe stays as it is, whichever engine was measured. Only its paths follow a folder that has moved."""
        saved = SavedRecipe.read(self.folder.path)
        has_moved = read_result(self.folder.path).run_folder != str(self.folder.path)
        self.note(speed=speed, unfinished=None)
        self.result = self._as_stored(saved)
        files = self._files(self.result, saved)
        if not has_moved:
            del files[RECIPE]
        self.folder.record(files)

    def _write_card(self, result: Result, saved: SavedRecipe, export: Path, earlier: Path | None = None) -> None:
        result = result.model_copy(update={"server": None})
        card = model_card(result, saved.recipe, export, command=command_of(saved.text(None)), earlier=earlier)
        write_whole(export / CARD, card)

    def _as_stored(self, saved: SavedRecipe) -> Result:
        """The result for sharing. Its remedy's command follows the folder, and has the saved command's settings."""
        losses = self.result.losses
        if losses and losses.remedy:
            command = saved.command_with(losses.remedy.override, self.folder.path)
            remedy = losses.remedy.model_copy(update={"command": command})
            self.note(losses=losses.model_copy(update={"remedy": remedy}))
        return for_sharing(self.result, self.request.quote_text)

    def _model_fields(self, made_in: Path) -> dict[str, Any]:
        model = str(self.export / servable(made_in).relative_to(made_in))
        command = serve_command(self._made_by, model, source=self.source, in_fp32=self.result.overflows_fp16)
        return {"model_path": model, "serve_command": command, "context": self._made_by.context}

    def _as_requested(self) -> SavedRecipe:
        of_models = model_digests(self._made_by, self.result.source_checksums)
        return SavedRecipe.of(self._made_by, self.note_inputs().model_copy(update=of_models))

    def _saved(self) -> SavedRecipe:
        saved = self._as_requested()
        if self._earlier_recipe:
            return saved.after(self._earlier_recipe, self._had_scores)
        return saved

    def _files(self, result: Result, saved: SavedRecipe) -> dict[str, str]:
        return {
            RECIPE: saved.text(self.folder.path),
            REPORT: run_page(result, saved.recipe),
            RESULT: result.model_dump_json(indent=2) + "\n",
        }

    def fail(self, error: BaseException) -> BaseException:
        """Records the failure, and gives the error to raise."""
        stage, work = self.progress.current_stage, self.progress.work
        if isinstance(error, HyperquantError):
            problems = error.problems
        elif isinstance(error, KeyboardInterrupt):
            problems = (Problem(stage, "The run was interrupted."),)
        else:
            problems = (explain(error, stage, "`hyperquant doctor` checks this machine.", work),)
        cause = "\n".join(map(str, problems))
        if self.request.source_url or self.request.export_url:
            # A server's URL may name a private host, or hold a password.
            cause = re.sub(r"https?://[^\s']*[^\s':]", "the server", cause)

        # Finished blocks are kept for the next run, unless they are faulty or are what filled the disk.
        if isinstance(error, FaultyExport | SourceChanged | UnsoundSource) or is_disk_full(error, self.folder.path):
            self.folder.drop_work()
        if isinstance(error, Exception):
            self.note(unfinished=None)
        with suppress(OSError):
            self.record(status="failed", error=cause)
        with suppress(OSError), self.folder.log.open("a") as log:
            traceback.print_exception(error, file=log)
            if work:
                print(f"{WORK_IN_A_LOG}{work}", file=log)

        if not isinstance(error, Exception):
            return error
        if isinstance(error, RequestError) and (self.folder.holds_earlier_run or not self.result.model_path):
            return RequestError(*problems)
        details = f"The details are in {self.folder.log}."
        if self.result.model_path and not self.result.checkpoint:
            details += f" The verified model stays in {self.result.model_path}."
        return FailedRun(*problems, Problem("log", details), result=self.result)


def overflow_warning(result: Result) -> str | None:
    """The warning for a GPU without BF16, if the run has seen activations that FP16 cannot hold."""
    if (result.largest_activation or 0) <= _LARGEST_FP16:
        return None
    return (
        f"{result.gpu} has no BF16, so the model is served in FP16, which ends at {_LARGEST_FP16:,}. Activations of "
        f"{result.largest_activation:,.0f} were seen, so expect NaN. Serve it in FP32, or on a GPU that has BF16."
    )


def _blank_result(request: Request, folder: RunFolder) -> Result:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Result(
        status="failed",
        run_folder=str(folder.path),
        recipe=request.recipe_name,
        scheme=request.recipe.scheme,
        model=_as_named(request.recipe.model),
        revision=request.recipe.revision,
        base_model=request.recipe.base_model,
        base_revision=request.recipe.base_revision,
        gpu=request.gpu.name,
        gpu_profile=gpu_profiles.unless_shipped(request.gpu),
        engine=request.engine,
        tp=request.tp,
        allow_emulated=request.allow_emulated,
        versions=versions,
    )


def _as_named(model: str | None) -> str | None:
    """A job that fails before it is planned has its folder as it was typed, and others by its whole path."""
    if model is None or is_hub_id(model):
        return model
    return str(absolute(model))
