"""Serves a run's source and then its export, and sends both the same loads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, RunError
from hyperquant.core.locations import absolute
from hyperquant.core.progress import Progress
from hyperquant.core.result import Answer, Load, Speed, SpeedPoint, Throughput
from hyperquant.formats import format_loaded_by
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.locate import folder_with_tokenizer, open_model, with_weights
from hyperquant.planning.adapters import no_source_to_bench, require_merged_server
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

        with self._server("source", export, scratch, progress) as server:
            source_answers = _answers_of(server, prompts)
            source_figures = self._send_loads("source", server, tokenizer, progress)
        with self._server("export", export, scratch, progress) as server:
            export_answers = _answers_of(server, prompts)
            require_sense(prompts, source_answers, export_answers)
            export_figures = self._send_loads("export", server, tokenizer, progress)

        answers = []
        for prompt, source_answer, export_answer in zip(prompts, source_answers, export_answers, strict=True):
            answers.append(Answer(prompt=prompt, source=source_answer, export=export_answer))
        points = []
        for load, of_source, of_export in zip(self._loads, source_figures, export_figures, strict=True):
            points.append(SpeedPoint.of(load, of_source, of_export))
        engine = self._engine.title
        if all(self._urls.values()):
            engine = "running servers"
        return Speed(engine=engine, generator=self._generator.name, answers=tuple(answers), points=tuple(points))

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
            raise RequestError(no_source_to_bench())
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

    @contextmanager
    def _server(self, role: str, export: Path, scratch: Path, progress: Progress) -> Iterator[Server]:
        """Yields the server for "source" or "export": the user's own, or one that is started and ended here."""
        url = self._urls[role]
        if url:
            yield describe_server(url)
            return
        with ExitStack() as cleanup:
            model = export
            if role == "source":
                model = self._servable_source(cleanup, scratch, progress)
            flags = self._size_flags()
            with progress.stage(f"Starting {self._engine.title} on the {role}"):
                # The flags set the context that the loads need, in place of the request's.
                request = self._request.model_copy(update={"context": None})
                url = cleanup.enter_context(serving(request, model, role == "export", flags, self._source))
            yield describe_server(url)

    def _size_flags(self) -> list[str]:
        """Returns the engine's flags that make room for the largest load."""
        streams = max(self._request.bench.concurrency)
        sizes = {"streams": streams, "context": self._context, "total_context": streams * self._context}
        return [word.format(**sizes) for word in self._engine.serve.bench]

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
    input_lens = dict.fromkeys(options.input_len)
    output_lens = dict.fromkeys(options.output_len)
    concurrencies = dict.fromkeys(options.concurrency)
    loads = []
    for index, (input_len, output_len, concurrency) in enumerate(product(input_lens, output_lens, concurrencies)):
        load = Load(
            input_len=input_len,
            output_len=output_len,
            concurrency=concurrency,
            requests=options.requests or max(_FEWEST_REQUESTS, 4 * concurrency),
            seed=options.seed + index,
        )
        loads.append(load)
    return loads


def _server_context(request: Request, source: Checkpoint) -> int:
    """Returns the context that the longest request needs, or raises RequestError if the model's is too short."""
    longest = max(request.bench.input_len) + max(request.bench.output_len)
    model_context: int = source.setting("max_position_embeddings") or 2 * longest
    if longest >= model_context:
        message = f"A request has {longest:,} tokens, but the model takes fewer than {model_context:,}."
        raise RequestError(Problem("bench", message, "Lower bench.input_len or bench.output_len."))
    return min(model_context, int(_SPARE_CONTEXT * longest) + 64)


def _answers_of(server: Server, prompts: list[str]) -> list[str]:
    """Asking also warms the server up."""
    return [complete(server, prompt, _ANSWER_TOKENS) for prompt in prompts]


def require_sense(prompts: list[str], source: list[str], export: list[str]) -> None:
    """Takes both models' answers to the prompts, and raises RunError if too few of them start alike.

    Greedy answers soon part ways, so only their first words are compared.
    """
    unlike = []
    for prompt, source_answer, export_answer in zip(prompts, source, export, strict=True):
        if not export_answer or export_answer.split()[:1] != source_answer.split()[:1]:
            unlike.append((prompt, source_answer, export_answer))
    if len(unlike) > (1 - _LEAST_AGREEMENT) * len(prompts):
        prompt, source_answer, export_answer = unlike[0]
        message = (
            f"It does not answer sensibly: {len(unlike)} of {len(prompts)} answers start unlike the source's. "
            f"After {prompt!r} it says {export_answer!r}, and the source {source_answer!r}."
        )
        raise RunError(Problem("export", message, "Check the engine's version and flags, or use more bits."))
