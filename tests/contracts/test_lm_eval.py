"""What hyperquant relies on in lm-eval beyond its public interface. Each docstring names the file that does."""

import contextlib
import inspect
import math

import pytest
import transformers

pytestmark = pytest.mark.slow
BOS = 0


def request(*arguments):
    from lm_eval.api.instance import Instance

    return Instance("loglikelihood", doc={}, arguments=arguments, idx=0)


@pytest.fixture
def in_process(model):
    from lm_eval.models.huggingface import HFLM

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model())
    return HFLM(loaded, tokenizer=transformers.AutoTokenizer.from_pretrained(model()), batch_size=2)


def test_scoring_goes_through_model_call_with_rows_padded_by_zeros(in_process, calls_to):
    """evaluate/backends.py"""
    calls = calls_to(in_process, "_model_call")
    in_process.loglikelihood([request("the old mill", " and"), request("the", " and")])
    long, short = calls[0]["inps"].tolist()
    assert long == in_process.tok_encode("the old mill")
    assert short == [*in_process.tok_encode("the"), 0, 0]


def test_generating_goes_through_model_generate_with_a_named_mask(in_process, calls_to):
    """evaluate/backends.py"""
    calls = calls_to(in_process, "_model_generate")
    options = {"until": ["\n"], "max_gen_toks": 1}
    in_process.generate_until([request("the old mill", options), request("the", options)])
    mask = calls[0]["generation_kwargs"]["attention_mask"].bool()
    assert calls[0]["context"][1][mask[1]].tolist() == in_process.tok_encode("the")


@pytest.mark.parametrize(("add_bos_token", "count"), [(None, 2), (True, 2), (False, 1)])
def test_a_whole_text_gets_a_second_bos_token_unless_that_is_turned_off(in_process, calls_to, add_bos_token, count):
    """evaluate/backends.py"""
    calls = calls_to(in_process, "_model_call")
    in_process.add_bos_token = add_bos_token
    in_process.loglikelihood_rolling([request("the old mill")])
    assert calls[0]["inps"][0].tolist().count(BOS) == count


@pytest.mark.parametrize("at_once", [1, 2])
def test_each_request_to_a_server_goes_through_create_payload_as_token_ids(model, monkeypatch, at_once):
    """evaluate/backends.py"""
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    class BeforeSending(BaseException):
        """lm-eval would retry after an Exception."""

    seen = []

    def stop(_self, messages, **_options):
        seen.append([list(row) for row in messages])
        raise BeforeSending

    assert list(inspect.signature(LocalCompletionsAPI._create_payload).parameters)[:2] == ["self", "messages"]
    monkeypatch.setattr(LocalCompletionsAPI, "_create_payload", stop)
    served = LocalCompletionsAPI(base_url="unused:", model="tiny", tokenizer=str(model()), num_concurrent=at_once)
    served.add_bos_token = True
    with contextlib.suppress(BeforeSending):
        served.loglikelihood([request("the old", " mill")])
    assert seen == [[served.tokenizer.encode("the old mill")]]


def test_a_loaded_model_has_its_weights_tied_again(model, calls_to):
    """runtime/reload.py"""
    from lm_eval.models.huggingface import HFLM

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model())
    calls = calls_to(loaded, "tie_weights")
    HFLM(loaded, tokenizer=transformers.AutoTokenizer.from_pretrained(model()))
    assert calls


@pytest.mark.parametrize(
    ("name", "scores", "expected"),
    [
        ("mean", [1, 0, 0, 0], 1 / 4),
        ("perplexity", [-1, -3], math.exp(4 / 2)),
        ("weighted_perplexity", [(-1, 1), (-9, 3)], math.exp(10 / 4)),
        ("bits_per_byte", [(-1, 1), (-9, 3)], 10 / 4 / math.log(2)),
    ],
)
def test_an_aggregation_has_this_name_and_is_a_function_of_two_sums(name, scores, expected):
    """evaluate/recovery.py and evaluate/perplexity.py"""
    import lm_eval.api.metrics  # noqa: F401 (it fills the registry)
    from lm_eval.api.registry import get_aggregation

    aggregate = get_aggregation(name)
    assert aggregate.__name__ == name
    assert aggregate(scores) == pytest.approx(expected)


def test_a_task_manager_takes_a_path_in_place_of_a_name(task_dir):
    """evaluate/tasks.py passes on only the names that it knows."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    assert manager.all_tasks == []
    assert list(manager.load([str(task_dir / "pick.yaml")])["tasks"]) == ["pick"]


def test_a_managers_factory_loads_each_config_and_datasets_looks_in_the_working_folder(tmp_path):
    """evaluate/tasks.py and evaluate/tasks.py"""
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._factory import TaskFactory

    folder = tmp_path / "tasks"
    folder.mkdir()
    (folder / "rows.jsonl").write_text('{"text": "a"}')
    (folder / "base").write_text("{dataset_path: json, dataset_kwargs: {data_files: rows.jsonl}}")
    (folder / "mine.yaml").write_text("{task: mine, include: base}")
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    assert type(manager._factory) is TaskFactory
    assert manager._factory._load_full_config(manager.task_index["mine"], None)["dataset_path"] == "json"
    with pytest.raises(FileNotFoundError):
        manager.load(["mine"])


def test_a_servers_model_keeps_its_longest_answer_under_a_private_name():
    """evaluate/backends.py"""
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    served = LocalCompletionsAPI(base_url="http://127.0.0.1:1", tokenizer_backend=None, max_gen_toks=7)
    assert served._max_gen_toks == 7
