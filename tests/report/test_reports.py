"""Pages, cards and comparisons, and what users have stored."""

import csv
import io
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, edit_json
from markdown_it import MarkdownIt

from hyperquant.config.compose import request_from
from hyperquant.core.run_files import read_result

HOSTILE = "=1+1 <script>alert(1)</script> [x](javascript:y) | *a* ``` \x1b[2J"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def rendered(markdown):
    return Page(MarkdownIt("commonmark").enable("table").render(markdown))


@pytest.fixture
def hostile_run(cli, model, text, task_dir):
    source = Path(shutil.copytree(model(), "<img src=x>"))
    (source / "README.md").write_text(
        "---\nlicense: apache-2.0\nlanguage: [en]\nmodel-index: []\n---\nMade by its authors."
    )
    Path("=mine.yaml").write_text(yaml.safe_dump({"scheme": "ptpc_fp8", "description": HOSTILE}))
    tasks = [f"task_dir={task_dir}", "recipe.evaluation.tasks=[pick]", "recipe.evaluation.max_gap=0.5"]
    done = cli("recipe==mine.yaml", "gpu=mi300x", f"model={source}", *text, *tasks, "output_dir=@run")
    assert done.code == 0, done.err
    return Path("@run")


@pytest.mark.slow
def test_the_page_is_self_contained_and_in_order_and_names_stay_text(hostile_run):
    page = Page((hostile_run / "report.html").read_text())
    assert (page.addresses, page.tags & {"script", "img", "link"}) == ([], set())
    parts = ["Verified", "vllm serve", "Recovery", "Where the loss comes from", "disagree most", "Recipe"]
    assert sorted(parts, key=lambda part: page.text.index(part)) == parts
    assert HOSTILE[:40] in page.text


@pytest.mark.slow
def test_the_card_keeps_the_licence_and_credit_and_no_local_folder(hostile_run, tmp_path):
    card = (hostile_run / "model/README.md").read_text()
    _, front, body = card.split("---\n", 2)
    assert yaml.safe_load(front) == {"license": "apache-2.0", "language": ["en"], "tags": ["quark", "hyperquant"]}
    page = rendered(body)
    assert (page.addresses, page.tags & {"script", "img", "em"}) == (["LICENSE", "README.source.md"], set())
    assert all(part in page.text for part in (HOSTILE[:59], "pick acc", "KL divergence", "scheme: ptpc_fp8"))
    assert str(tmp_path.parent) not in card
    assert (hostile_run / "model/README.source.md").read_text().endswith("Made by its authors.")


@pytest.mark.slow
def test_compare_keeps_names_as_text_in_every_format(hostile_run, cli):
    edit_json(hostile_run / "result.json", lambda result: result.update(error=HOSTILE))
    [row] = csv.DictReader(io.StringIO(cli("compare", hostile_run, "--csv").out))
    assert (row["run"], row["recipe"], row["note"][:5]) == ("'@run", "'=mine", "'=1+1")
    for page in (
        rendered(cli("compare", hostile_run, "--markdown").out),
        Page(cli("compare", hostile_run, "--format", "html").out),
    ):
        assert HOSTILE[:59] in page.text
        assert (page.addresses, page.tags & {"script", "img", "em"}) == ([], set())
    assert "\x1b" not in cli("compare", hostile_run).out
    assert json.loads(cli("compare", hostile_run, "--json").out)[0]["note"] == HOSTILE


def test_the_best_trade_offs_are_those_that_nothing_beats(quantized, cli):
    jobs = [
        ("llama", f"recipe.scheme={scheme}") for scheme in ("ptpc_int8", "int4_wo_32", "mxfp4_weight_only", "mxfp4")
    ]
    folders = [quantized(*job).run_folder for job in [*jobs, ("mistral", "recipe.scheme=mxfp4")]]
    assert [row["best"] for row in json.loads(cli("compare", *folders, "--json").out)] == [
        True,
        True,
        True,
        False,
        True,
    ]


def test_runs_on_other_samples_of_one_text_are_not_ranked(quantized, cli):
    words = ["recipe.evaluation.text=self", "recipe.evaluation.seq_len=32"]
    folders = [quantized("llama", *words, f"recipe.evaluation.seed={seed}").run_folder for seed in (0, 1)]
    assert [row["best"] for row in json.loads(cli("compare", *folders, "--json").out)] == [True, True]


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "no readable"), ("{", "no readable"), ('{"format": 2}', "Upgrade")]
)
def test_what_is_no_result(content, reason, cli):
    if content:
        Path("result.json").write_text(content)
    done = cli("compare", ".")
    assert (done.code, reason in done.err) == (2, True)


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/stored").iterdir()), ids=lambda folder: folder.name)
def test_what_a_released_version_stored_still_opens_whole(folder, cli):
    stored = json.loads((folder / "result.json").read_text())
    read = read_result(folder).model_dump(mode="json")
    assert {key: read[key] for key in stored} == stored
    recipe = request_from([f"recipe={folder}/recipe.yaml", "gpu=mi355x"]).recipe.model_dump(mode="json")
    for key, value in yaml.safe_load((folder / "recipe.yaml").read_text()).items():
        assert recipe[key].items() >= value.items() if isinstance(value, dict) else recipe[key] == value
    assert cli("compare", folder).code == 0
