import re
import runpy

import pytest
from helpers import ROOT

import hyperquant
from hyperquant.cli import VERBS
from hyperquant.config.schema import Recipe
from hyperquant.config.validation import section
from hyperquant.core.measurements import Fidelity, Losses
from hyperquant.core.result import Result

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "".join(page.read_text() for page in PAGES)


@pytest.mark.parametrize("generator", ["hardware_table.py", "families_list.py"])
def test_the_generated_parts_are_those_of_the_data(generator):
    script = runpy.run_path(ROOT / "docs" / generator)
    assert script["PAGE"].read_text() == script["page"]()


def test_every_key_of_a_recipe_is_documented():
    inner = [key for name in Recipe.model_fields if (part := section(Recipe, name)) for key in part.model_fields]
    assert [key for key in (*Recipe.model_fields, *inner) if not re.search(rf"\b{key}[`.:]", MANUAL)] == []


def test_every_command_is_documented():
    assert [verb for verb in VERBS if f"hyperquant {verb}" not in MANUAL] == []


def test_every_key_of_a_result_is_documented():
    text = (ROOT / "docs/scripts.md").read_text()
    keys = [*Result.model_fields, *Fidelity.model_fields, *Losses.model_fields]
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_every_public_name_is_documented():
    text = (ROOT / "docs/python.md").read_text()
    assert [name for name in hyperquant.__all__ if f"`{name}`" not in text] == []


def anchors_of(page):
    """The anchors that GitHub makes of a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []
