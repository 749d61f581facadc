"""Nothing is lost, and a run can be repeated."""

import resource
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
from helpers import COMMAND, bytes_in, edit_tensors, result_in

from hyperquant.config.compose import request_from
from hyperquant.jobs.folder import RunFolder


@pytest.fixture
def job(model, text):
    return ["recipe=fp8", "gpu=mi300x", f"model={model()}", *text]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["recipe=granite_fp8", "recipe.evaluation.tasks=[]"],
        ["recipe=int4_gptq"],
        ["recipe.calibration.dataset=self"],
        ["recipe.calibration.dataset=general"],
    ],
)
def test_a_runs_recipe_gives_the_same_bytes_from_elsewhere(words, job, cli, tmp_path, monkeypatch):
    assert cli(*job, *words, "recipe.calibration.seq_len=40", "output_dir=first").code == 0
    monkeypatch.chdir(tmp_path / "first")
    monkeypatch.setenv("HYPERQUANT_CACHE", str(tmp_path / "empty cache"))
    again = cli(*Path("recipe.yaml").read_text().splitlines()[0].split()[2:], "output_dir=../second")
    assert again.code == 0, again.err
    assert bytes_in(tmp_path / "second/model") == bytes_in(tmp_path / "first/model")


@pytest.mark.slow
def test_an_earlier_result_is_replaced_only_when_asked(job, cli):
    cli(*job, "output_dir=run")
    Path("run/notes.txt").write_text("mine")
    before = bytes_in("run")
    refused = cli(*job, "recipe=ptpc_fp8", "output_dir=run")
    assert (refused.code, bytes_in("run")) == (2, before)
    assert "overwrite=true" in refused.err
    assert cli(*job, "recipe=ptpc_fp8", "output_dir=run", "overwrite=true").code == 0
    assert (result_in("run")["scheme"], Path("run/notes.txt").read_text()) == ("ptpc_fp8", "mine")


@pytest.mark.parametrize("name", ["notes.txt", "recipe.yaml", "result.json", "model/weights.bin", ".secret"])
def test_a_users_files_are_not_touched(name, job, cli):
    (Path("run") / name).parent.mkdir(parents=True)
    (Path("run") / name).write_text("mine")
    assert cli(*job, "output_dir=run").code == 2
    assert bytes_in("run") == {name: b"mine"}


@pytest.mark.parametrize("output", ["run/model", "run", "link"])
def test_the_source_is_never_overwritten(output, job, cli, model):
    shutil.copytree(model(), "run/model")
    Path("link").symlink_to("run/model")
    done = cli(*job, "model=run/model", f"output_dir={output}", "overwrite=true")
    assert done.code == 2
    assert "holds the source" in done.err
    assert bytes_in("run/model") == bytes_in(model())


@pytest.mark.parametrize("output", ["file", "file/below"])
def test_an_output_that_cannot_be_written(output, job, cli):
    Path("file").write_text("mine")
    done = cli(*job, f"output_dir={output}")
    assert done.code == 2
    assert "cannot be written" in done.err


@pytest.mark.slow
def test_evaluating_again_keeps_how_the_model_was_made_and_is_served(job, cli):
    assert cli(*job, "recipe.scheme=mxfp4", "allow_emulated=true", "context=128", "output_dir=run").code == 0
    recipe, serve = Path("run/recipe.yaml").read_text(), result_in("run")["serve_command"]
    assert "context=128 allow_emulated=true" in recipe
    assert cli("evaluate", "run", "recipe.device=cpu").code == 0
    assert (Path("run/recipe.yaml").read_text(), result_in("run")["serve_command"]) == (recipe, serve)


@pytest.mark.slow
def test_a_skip_is_a_result_too(job, cli):
    skip = [*job, "recipe=mxfp4", "on_unsupported=skip"]
    cli(*skip, "output_dir=skipped")
    assert cli(*job, "output_dir=skipped").code == 0
    assert cli(*skip, "output_dir=skipped").code == 2
    assert cli(*skip, "output_dir=skipped", "overwrite=true").code == 0
    assert result_in("skipped")["status"] == "skipped"


@pytest.mark.parametrize("moves", range(8))
def test_ctrl_c_while_replacing_leaves_one_whole_run(moves, job, cli, quantized, monkeypatch):
    shutil.copytree(quantized().run_folder, "run")
    replace, count = Path.replace, iter(range(99))

    def interrupted(path, target):
        is_swap = ".replaced" in str(target) or (path.parent.name == ".unfinished" and target.parent.name == "run")
        if is_swap and next(count) == moves:
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    assert cli(*job, "recipe=ptpc_int8", "output_dir=run", "overwrite=true").code == 130
    is_new = '"int8"' in Path("run/model/config.json").read_text()
    assert result_in("run")["scheme"] == ("ptpc_int8" if is_new else "fp8")
    assert ("ptpc_int8" in Path("run/recipe.yaml").read_text()) == is_new


def test_two_runs_do_not_collide(job, cli):
    request = request_from(job)
    assert len({RunFolder.for_request(request).path for _ in range(20)}) == 20
    request = request_from([*job, "output_dir=run"])
    with RunFolder.for_request(request).claimed(request):
        assert "Another run is writing" in cli(*job, "output_dir=run").err


@pytest.mark.slow
def test_a_full_disk_harms_no_earlier_result_and_leaves_no_half_model(job, cli):
    cli(*job, "output_dir=earlier")
    before = bytes_in("earlier/model"), result_in("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (120_000, limits[1]))
    try:
        codes = [cli(*job, f"output_dir={name}", "overwrite=true").code for name in ("earlier", "fresh")]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert codes == [3, 3]
    assert (bytes_in("earlier/model"), result_in("earlier")) == before
    assert not Path("fresh/model").exists()
    assert result_in("fresh")["status"] == "failed"
    assert cli(*job, "output_dir=fresh").code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "code"), [pytest.param(signal.SIGKILL, -9, marks=pytest.mark.long), (signal.SIGINT, 130)]
)
def test_a_stopped_run_leaves_no_model_and_can_be_run_again(stop, code, job, cli, model):
    words = [*job, f"model={model('llama', num_hidden_layers=24)}", "output_dir=run"]
    # A shell's background job ignores Ctrl-C, and so would its children.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*COMMAND, *words], stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
        while process.poll() is None and not list(Path("run").rglob("model-00003-*.safetensors")):
            time.sleep(0.005)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == code
    assert not Path("run/model").exists()
    assert "Going on from an earlier run" in cli(*words).err
    assert cli(*words, "output_dir=unbroken").code == 0
    assert bytes_in("run/model") == bytes_in("unbroken/model")


def test_a_lock_left_by_a_killed_import_does_not_hang_the_next(tmp_path):
    from hyperquant.quantize.quark_adapter.startup import _sole_builder

    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/lock").touch()
    with _sole_builder(tmp_path):
        assert not (tmp_path / "kernel/lock").exists()


@pytest.mark.slow
def test_a_failed_evaluation_keeps_the_verified_model(job, cli, model):
    shutil.copytree(model(), "source")
    edit_tensors("source", lambda tensors: tensors["model.norm.weight"].fill_(3e38))  # Finite, until it multiplies.
    done = cli(*job, "model=source", "output_dir=run")
    assert done.code == 3
    assert "source gives NaN" in done.err
    assert result_in("run")["status"] == "failed"
    assert Path(result_in("run")["model_path"], "config.json").exists()
