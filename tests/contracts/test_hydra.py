"""What hyperquant relies on in Hydra beyond its public interface. Each docstring names the file that does."""

import logging
from types import SimpleNamespace

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext

from hyperquant import RequestError
from hyperquant.cli import job
from hyperquant.config.hydra_setup import our_hydra


@pytest.fixture
def launcher_for(tmp_path, monkeypatch):
    """launcher_for(task, *overrides) is Hydra's launcher, made without `hydra.main`."""
    from hydra._internal.callbacks import Callbacks

    def make(task, *overrides):
        config = compose("sweep", [f"hydra.sweep.dir={tmp_path}", *overrides], return_hydra_config=True)
        context = HydraContext(config_loader=GlobalHydra.instance().config_loader(), callbacks=Callbacks(config))
        return Plugins.instance().instantiate_launcher(context, task, config)

    root = logging.getLogger()
    level = root.level
    monkeypatch.setattr(root, "handlers", [])
    with our_hydra():
        yield make
    root.setLevel(level)


@pytest.mark.slow
def test_a_launcher_made_by_hand_returns_each_jobs_value_and_sets_up_logging(launcher_for):
    """jobs/sweep/launch.py"""
    launcher = launcher_for(lambda config: config.job * 10)
    jobs = launcher.launch([["job=3"], ["job=4"]], 3)
    assert [done.return_value for done in jobs] == [30, 40]
    assert logging.getLogger().handlers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "plugin", "words"),
    [
        ("parallel", "hydra_joblib_launcher", {"joblib"}),
        ("slurm", "hydra_submitit_launcher", {"submitit", "Slurm"}),
        ("submitit_local", "hydra_submitit_launcher", {"submitit"}),
    ],
)
def test_a_launchers_kind_shows_in_its_class_name(name, plugin, words):
    """jobs/sweep/launch.py"""
    pytest.importorskip(f"hydra_plugins.{plugin}")
    with our_hydra():
        target = compose("sweep", [f"hydra/launcher={name}"], return_hydra_config=True).hydra.launcher._target_
    assert {word for word in ("joblib", "submitit", "Slurm") if word in target} == words


def test_submitit_stops_waiting_at_the_first_lost_job(launcher_for, monkeypatch):
    """jobs/sweep/launch.py hands it one job at a time."""
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    import submitit

    waited_for = []

    def killed():
        waited_for.append("a job")
        raise RuntimeError("killed")

    monkeypatch.setattr(submitit.AutoExecutor, "map_array", lambda *_: [SimpleNamespace(results=killed)] * 2)
    with pytest.raises(RuntimeError, match="killed"):
        launcher_for(print, "hydra/launcher=submitit_local").launch([["job=0"], ["job=1"]], 0)
    assert waited_for == ["a job"]


def test_a_second_hydra_is_refused_but_the_first_can_be_set_aside(tmp_path):
    """config/hydra_setup.py"""
    (tmp_path / "callers.yaml").write_text("owner: caller")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        with pytest.raises(ValueError, match="already initialized"):
            initialize_config_dir(str(tmp_path), version_base="1.3")
        callers_hydra = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        assert not GlobalHydra.instance().is_initialized()
        GlobalHydra.instance().hydra = callers_hydra
        assert compose("callers").owner == "caller"


@pytest.mark.parametrize("text", ["~/model", "a=b", "modèle"])
def test_the_grammar_reads_some_paths_only_in_quotes(text):
    """config/overrides.py"""
    parser = OverridesParser.create()
    with pytest.raises(HydraException):
        parser.parse_override(f"key={text}")
    assert parser.parse_override(f"key={QuotedString(text, Quote.single).with_quotes()}").value() == text


def test_the_parser_spells_out_a_sweeps_values():
    """config/overrides.py"""
    parser = OverridesParser.create()
    assert list(parser.parse_override("key=range(1,3)").sweep_string_iterator()) == ["1", "2"]
    assert list(parser.parse_override("key=a,'b,c'").sweep_string_iterator()) == ["a", "'b,c'"]
    assert parser.parse_override("key=glob(*)").value_type == ValueType.GLOB_CHOICE_SWEEP


def test_hydra_refuses_to_delete_a_null_and_cannot_name_a_pattern():
    """config/compose.py"""
    with our_hydra():
        assert "tp" not in compose("config", ["~tp"])
        for word in ("~model", "~bench.*seed"):
            with pytest.raises(HydraException):
                compose("config", [word])


def test_the_main_object_prints_the_config_and_the_scripts(capsys):
    """cli/show_config.py and cli/completion.py"""
    with our_hydra() as hydra:
        hydra.show_cfg("config", ["tp=2"], "job", "tp", False)
        assert capsys.readouterr().out == "2\n"
        with pytest.raises(SystemExit):
            hydra.show_cfg("config", [], "job", "nothing", False)
        HydraConfig.instance().cfg = None
        hydra.shell_completion("config", ["install=bash"])
        assert 'compgen -o nospace -o default -W "$choices"' in capsys.readouterr().out


def test_our_flags_cover_hydras():
    """cli/job.py"""
    from hydra._internal.utils import get_args_parser

    for action in get_args_parser()._actions:
        for flag in action.option_strings:
            try:
                job.parse([flag])
            except RequestError as error:
                assert "no such flag" not in str(error) or flag in ("-h", "--help", "--version")  # noqa: PT017
        if action.dest == "info":
            assert tuple(action.choices) == job.INFO_TOPICS
