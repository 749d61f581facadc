"""Serves a run's source and then its export, and sends both the same loads."""

from collections.abc import Iterator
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
from hyperquant.formats.gguf.llamacpp import CONVERTER, LlamaCpp
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.locate import folder_with_tokenizer, open_model, with_weights
from hyperquant.serve.load import Generator
from hyperquant.serve.server import Server, complete, describe_server, find_engine, serving

MAX_LOADS = 200
_FEWEST_REQUESTS = 8
_ANSWER_TOKENS = 12
_LEAST_AGREEMENT = 0.25
# A generator's random prompt may come out a little longer when the server tokenizes it.
_SPARE_CONTEXT = 1.25


class Benchmark:
    def __init__(self, request: Request, source: Checkpoint) -> None:
        """Raises RequestError for all that it lacks, and starts nothing."""
        self._request, self._source, options = request, source, request.bench
        self._engine = catalog.engine(request.engine)
        self._urls = {"source": request.source_url, "export": request.export_url}
        grid = (dict.fromkeys(sizes) for sizes in (options.input_len, options.output_len, options.concurrency))
        self._loads = [
            Load(
                input_len=input_len,
                output_len=output_len,
                concurrency=streams,
                requests=options.requests or max(_FEWEST_REQUESTS, 4 * streams),
                seed=options.seed + number,
            )
            for number, (input_len, output_len, streams) in enumerate(product(*grid))
        ]
        longest = max(options.input_len) + max(options.output_len)
        trained = source.setting("max_position_embeddings") or 2 * longest
        self._context = min(trained, int(_SPARE_CONTEXT * longest) + 64)
        if longest >= trained:
            message = f"A request has {longest:,} tokens, but the model takes fewer than {trained:,}."
            raise RequestError(Problem("bench", message, "Lower bench.input_len or bench.output_len."))
        if len(self._loads) > MAX_LOADS:
            raise RequestError(Problem("bench", f"The grid has over {MAX_LOADS} loads.", "Split it."))
        if options.requests and options.requests < max(options.concurrency):
            raise RequestError(Problem("bench.requests", "It is below the concurrency.", "Raise it, or leave it out."))
        if source.is_gguf and not options.tokenizer:
            fix = "Name the model that it was converted from, with bench.tokenizer=ID or DIR."
            raise RequestError(Problem("bench", "The load generator cannot read a GGUF file's tokenizer.", fix))
        self._require_servers()
        self._generator = Generator(request)

    def run(self, export: Path, scratch: Path, progress: Progress) -> Speed:
        named = self._request.bench.tokenizer
        if named and absolute(named).is_dir():
            tokenizer = absolute(named)
        else:
            tokenizer = folder_with_tokenizer(open_model(named) if named else self._source)
        prompts, answers, figures = read_conf("prompts")["openings"], {}, dict[str, list[Throughput]]()
        for role in self._urls:
            with self._server(role, export, scratch, progress) as server:
                # These also warm the server up.
                answers[role] = [complete(server, prompt, _ANSWER_TOKENS) for prompt in prompts]
                if role == "export":
                    require_sense(prompts, answers["source"], answers["export"])
                with progress.stage(f"Loading the {role}'s server", len(self._loads)) as step:
                    figures[role] = []
                    for load in self._loads:
                        figures[role].append(self._generator.send(server, tokenizer, load))
                        step()
        points = zip(self._loads, figures["source"], figures["export"], strict=True)
        return Speed(
            engine="running servers" if all(self._urls.values()) else self._engine.title,
            generator=self._generator.name,
            answers=tuple(
                Answer(prompt=prompt, source=theirs, export=ours)
                for prompt, theirs, ours in zip(prompts, answers["source"], answers["export"], strict=True)
            ),
            points=tuple(SpeedPoint.of(*point) for point in points),
        )

    def _require_servers(self) -> None:
        for url in filter(None, self._urls.values()):
            describe_server(url)
        if all(self._urls.values()):
            return
        if not self._engine.serve.listen:
            fix = "Start servers yourself, and add source_url=… export_url=…."
            raise RequestError(Problem("engine", f"hyperquant does not start {self._engine.title}.", fix))
        find_engine(self._request)
        if self._converts_source:
            LlamaCpp(self._request).find(CONVERTER)

    @property
    def _converts_source(self) -> bool:
        return "gguf" in self._engine.formats and not (self._source.is_gguf or self._urls["source"])

    @contextmanager
    def _server(self, role: str, export: Path, scratch: Path, progress: Progress) -> Iterator[Server]:
        request, streams = self._request, max(self._request.bench.concurrency)
        with ExitStack() as started:
            if not (url := self._urls[role]):
                model = export if role == "export" else self._servable_source(started, scratch, progress)
                sizes = {"streams": streams, "context": self._context, "total_context": streams * self._context}
                words = [word.format(**sizes) for word in self._engine.serve.bench]
                with progress.stage(f"Starting {self._engine.title} on the {role}"):
                    unsized = request.model_copy(update={"context": None})
                    url = started.enter_context(serving(unsized, model, role == "export", words))
            yield describe_server(url)

    def _servable_source(self, cleanup: ExitStack, scratch: Path, progress: Progress) -> Path:
        source = with_weights(self._source)
        if not self._converts_source:
            return Path(source.name) if source.is_gguf else source.path(".")
        folder = cleanup.enter_context(TemporaryDirectory(prefix=".source-", dir=scratch))
        with progress.stage("Converting the source to GGUF"):
            return LlamaCpp(self._request).in_16_bits(source, Path(folder, "source.gguf"))


def require_sense(prompts: list[str], source: list[str], export: list[str]) -> None:
    """Greedy answers soon part ways, so only their first words are compared."""
    pairs = zip(prompts, source, export, strict=True)
    unlike = [(p, theirs, ours) for p, theirs, ours in pairs if not ours or ours.split()[:1] != theirs.split()[:1]]
    if len(unlike) > (1 - _LEAST_AGREEMENT) * len(prompts):
        prompt, theirs, ours = unlike[0]
        message = (
            f"It does not answer sensibly: {len(unlike)} of {len(prompts)} answers start unlike the source's. "
            f"After {prompt!r} it says {ours!r}, and the source {theirs!r}."
        )
        raise RunError(Problem("export", message, "Check the engine's version and flags, or use more bits."))
