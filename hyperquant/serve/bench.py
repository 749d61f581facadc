"""Serves a run's source and then its export, and sends both the same loads."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, RunError
from hyperquant.core.locations import absolute
from hyperquant.core.measurements import Answer, Load, Speed, SpeedPoint, Throughput
from hyperquant.core.progress import Progress
from hyperquant.formats import format_loaded_by
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.locate import folder_with_tokenizer, open_model, with_weights
from hyperquant.planning.adapters import NO_SOURCE_TO_BENCH, require_merged_server
from hyperquant.planning.fit import served_context
from hyperquant.serve.load import Generator
from hyperquant.serve.server import Server, complete, describe_server, find_engine, serving

MAX_LOADS = 200
_FEWEST_REQUESTS = 8
_ANSWER_TOKENS = 12
_LEAST_AGREEMENT = 0.25
# A generator's random prompt may come out a little longer when the server tokenizes it.
_SPARE_CONTEXT = 1.25


class Benchmark:
    """Measures the speed of a source and its export, under the loads that a request's `bench` section asks for."""

    def __init__(self, request: Request, source: Checkpoint) -> None:
        """Raises RequestError for all that it lacks, and starts nothing."""
        self._request = request
        self._source = source
        self._engine = catalog.engine(request.engine)
        self._urls = {"source": request.source_url, "export": request.export_url}
        self._loads = _loads_of(request)
        self._context = _server_context(request, source)

        options = request.bench
        if len(self._loads) > MAX_LOADS:
            raise RequestError(Problem("bench", f"The grid has over {MAX_LOADS} loads.", "Split it."))
        if options.requests and options.requests < max(options.concurrency):
            raise RequestError(Problem("bench.requests", "It is below the concurrency.", "Raise it, or leave it out."))
        if source.file_format and not options.tokenizer:
            title = catalog.formats()[source.file_format].title
            fix = "Name the model that it was converted from, with bench.tokenizer=ID or DIR."
            raise RequestError(Problem("bench", f"The load generator cannot read a {title} file's tokenizer.", fix))
        self._convert_source: Callable[[Checkpoint, Path], Path] | None = None
        self._require_servers()
        self._generator = Generator(request)

    def run(self, export: Path, scratch: Path, progress: Progress) -> Speed:
        """Serves the source and then `export`, and returns their speeds. Temporary files go under `scratch`."""
        tokenizer = self._tokenizer_folder()
        prompts = read_conf("prompts")["openings"]

        with ExitStack() as cleanup:
            server = self._server("source", export, scratch, progress, cleanup)
            # Asking also warms a server up.
            of_source = {prompt: complete(server, prompt, _ANSWER_TOKENS) for prompt in prompts}
            source_figures = self._send_loads("source", server, tokenizer, progress)
        with ExitStack() as cleanup:
            server = self._server("export", export, scratch, progress, cleanup)
            answers = tuple(
                Answer(prompt=prompt, source=of_source[prompt], export=complete(server, prompt, _ANSWER_TOKENS))
                for prompt in prompts
            )
            require_sense(answers)
            export_figures = self._send_loads("export", server, tokenizer, progress)

        points = tuple(map(SpeedPoint.of, self._loads, source_figures, export_figures))
        engine = "running servers" if all(self._urls.values()) else self._engine.title
        return Speed(engine=engine, generator=self._generator.name, answers=answers, points=points)

    def _tokenizer_folder(self) -> Path:
        name = self._request.bench.tokenizer
        if not name:
            return folder_with_tokenizer(self._source)
        if absolute(name).is_dir():
            return absolute(name)
        return folder_with_tokenizer(open_model(name))

    def _send_loads(self, role: str, server: Server, tokenizer: Path, progress: Progress) -> list[Throughput]:
        figures = []
        with progress.stage(f"Loading the {role}'s server", len(self._loads)) as step:
            for load in self._loads:
                figures.append(self._generator.send(server, tokenizer, load))
                step()
        return figures

    def _require_servers(self) -> None:
        """Checks that each server that the user named answers, and that the others can be started."""
        if self._urls["source"]:
            require_merged_server(self._source, describe_server(self._urls["source"]).model)
        elif self._source.merge:
            raise RequestError(NO_SOURCE_TO_BENCH)
        if self._urls["export"]:
            describe_server(self._urls["export"])
        if all(self._urls.values()):
            return
        if not self._engine.serve.listen:
            fix = "Start servers yourself, and add source_url=… export_url=…."
            raise RequestError(Problem("engine", f"hyperquant does not start {self._engine.title}.", fix))
        find_engine(self._request)
        if not self._source.file_format and not self._urls["source"]:
            self._convert_source = format_loaded_by(self._engine.name).source_converter(self._request)

    def _server(self, role: str, export: Path, scratch: Path, progress: Progress, cleanup: ExitStack) -> Server:
        """The server for "source" or "export": the user's own, or one that is started here and ends with `cleanup`."""
        if url := self._urls[role]:
            return describe_server(url)
        model = export if role == "export" else self._servable_source(cleanup, scratch, progress)
        # These flags make room for the largest load, in place of the request's context.
        streams = max(self._request.bench.concurrency)
        sizes = {"streams": streams, "context": self._context, "total_context": streams * self._context}
        flags = [word.format(**sizes) for word in self._engine.serve.bench]
        request = self._request.model_copy(update={"context": None})
        with progress.stage(f"Starting {self._engine.title} on the {role}"):
            url = cleanup.enter_context(serving(request, model, role == "export", flags, self._source))
        return describe_server(url)

    def _servable_source(self, cleanup: ExitStack, scratch: Path, progress: Progress) -> Path:
        source = with_weights(self._source)
        if source.file_format:
            return Path(source.name)
        if self._convert_source is None:
            return source.path(".")
        folder = cleanup.enter_context(TemporaryDirectory(prefix=".source-", dir=scratch))
        with progress.stage(f"Converting the source to {catalog.format_of_engine(self._engine.name).title}"):
            return self._convert_source(source, Path(folder))


def require_engine_can_load(request: Request, made_for: str) -> None:
    """Raises RequestError if the export was made for an engine that names its scales otherwise, or rotates inputs."""
    engine = request.loader
    own = catalog.loader(made_for, request.recipe.format.name)
    is_rotated = not set(request.recipe.algorithm).isdisjoint(catalog.algorithm_stages()["online_rotation"])
    if is_rotated and not engine.online_rotation and not request.export_url:
        message = f"This export needs its inputs rotated, which {engine.title} does not do."
        raise RequestError(Problem("engine", message, f"Use engine={own.name}, or quantize again for {engine.title}."))
    if request.export_url or engine.fp8_groups.scale == own.fp8_groups.scale:
        return
    for name in (request.recipe.scheme, *request.recipe.layers.values()):
        if name in catalog.schemes() and catalog.schemes()[name].has_fp8_groups:
            message = f"This export was made for {own.title}, and {engine.title} would not find the scales of {name}."
            fix = f"Use engine={own.name}, or quantize again with engine={engine.name}."
            raise RequestError(Problem("engine", message, fix))


def _loads_of(request: Request) -> list[Load]:
    """Returns a load for each combination of the sizes. A size that is given twice counts once."""
    options = request.bench
    grid = product(*map(dict.fromkeys, (options.input_len, options.output_len, options.concurrency)))
    loads = []
    for seed, (input_len, output_len, streams) in enumerate(grid, start=options.seed):
        requests = options.requests or max(_FEWEST_REQUESTS, 4 * streams)
        load = Load(input_len=input_len, output_len=output_len, concurrency=streams, requests=requests, seed=seed)
        loads.append(load)
    return loads


def _server_context(request: Request, source: Checkpoint) -> int:
    """Returns the context that the longest request needs, or raises RequestError if the model's is too short."""
    longest = max(request.bench.input_len) + max(request.bench.output_len)
    model_context = served_context(source) or 2 * longest
    if longest >= model_context:
        message = f"A request has {longest:,} tokens, but the model takes fewer than {model_context:,}."
        raise RequestError(Problem("bench", message, "Lower bench.input_len or bench.output_len."))
    return min(model_context, int(_SPARE_CONTEXT * longest) + 64)


def require_sense(answers: tuple[Answer, ...]) -> None:
    """Raises RunError if too few of the export's answers start as the source's do.

    Greedy answers soon part ways, so only their first words are compared.
    """
    unlike = [pair for pair in answers if not pair.export or pair.export.split()[:1] != pair.source.split()[:1]]
    if len(unlike) > (1 - _LEAST_AGREEMENT) * len(answers):
        first = unlike[0]
        message = (
            f"It does not answer sensibly: {len(unlike)} of {len(answers)} answers start unlike the source's. "
            f"After {first.prompt!r} it says {first.export!r}, and the source {first.source!r}."
        )
        raise RunError(Problem("export", message, "Check the engine's version and flags, or use more bits."))
