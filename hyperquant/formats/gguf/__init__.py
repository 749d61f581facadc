"""GGUF, made and run by llama.cpp's own programs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.locations import absolute
from hyperquant.core.progress import Progress
from hyperquant.formats.base import Format
from hyperquant.formats.gguf import file, llamacpp
from hyperquant.formats.gguf.layout import file_type_choices, layout_of
from hyperquant.formats.gguf.llamacpp import CONVERTER, PROGRAMS, LlamaCpp, locate
from hyperquant.formats.summary import Summary
from hyperquant.model.architecture import TRUST_THE_CODE
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer
from hyperquant.planning.choices import Choices
from hyperquant.planning.patterns import Names
from hyperquant.planning.plan import Plan


class Gguf(Format):
    def export_bytes(self, plan: Plan) -> int:
        return layout_of(plan).bytes

    def stored_schemes(self, plan: Plan) -> Mapping[Layer, str]:
        return layout_of(plan).types

    def needs_calibration(self, plan: Plan) -> bool:
        return layout_of(plan).needs_importance

    def problems(self, plan: Plan) -> Iterator[Problem]:
        yield from layout_of(plan).problems()
        yield from llamacpp.model_problems(plan)
        if "auto_map" in plan.source.config and not plan.request.trust_remote_code:
            yield Problem("model", "llama.cpp's converter may run the code that comes with this model.", TRUST_THE_CODE)

    def warnings(self, plan: Plan) -> Iterator[str]:
        return layout_of(plan).warnings()

    def missing_tools(self, plan: Plan) -> list[Problem]:
        needed = PROGRAMS if plan.source.file_format else (*PROGRAMS, CONVERTER)
        try:
            LlamaCpp(plan.request).find(*needed)
        except RequestError as error:
            return list(error.problems)
        return []

    def choices(self, plan: Plan, names: Names) -> Choices:
        return file_type_choices(plan, names)

    def read_source(self, path: Path) -> Checkpoint:
        return file.read_gguf(path)

    def describe(self, model: str) -> Summary | None:
        path = absolute(model)
        if path.suffix.lower() == ".gguf" and not path.is_dir():
            return file.summarize(path)
        return None

    def set_up(self, progress: Progress) -> list[Path]:
        return llamacpp.set_up(progress)

    def find_program(self, name: str, llamacpp_dir: str | None) -> Path | None:
        return locate(name, llamacpp_dir)

    def source_converter(self, request: Request) -> Callable[[Checkpoint, Path], Path]:
        programs = LlamaCpp(request)
        programs.find(CONVERTER)
        return lambda source, folder: programs.convert(source, folder / "source.gguf")

    def run_source(self, plan: Plan, context: int, generates: bool) -> AbstractContextManager[Any]:
        from hyperquant.formats.gguf.source import served_model

        return served_model(plan.request, Path(plan.source.name), context, generates)


FORMAT = Gguf()
