import re
import runpy

import pytest
from helpers import ROOT

from hyperquant.config.schema import Recipe
from hyperquant.config.validation import section

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("generator", ["hardware_table.py", "families_table.py"])
def test_the_generated_tables_are_those_of_the_data(generator):
    script = runpy.run_path(ROOT / "docs" / generator)
    assert script["PAGE"].read_text() == script["page"]()


def test_every_key_of_a_recipe_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    inner = [key for name in Recipe.model_fields if (part := section(Recipe, name)) for key in part.model_fields]
    assert [key for key in (*Recipe.model_fields, *inner) if not re.search(rf"\b{key}[`.:]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
