"""Rewrites the list of families in models.md from the files in conf/families/. Run it after adding one."""

import textwrap
from pathlib import Path

from hyperquant.model.family import families

PAGE = Path(__file__).with_name("models.md")
MARK = "<!-- families_list.py writes the next paragraph. -->\n"


def page():
    """Returns the whole of models.md, with a fresh paragraph after the mark."""
    titles = sorted((family.title for family in families().values()), key=str.casefold)
    paragraph = textwrap.fill(f"There are {len(titles)} families: {'; '.join(titles)}.", 120, break_on_hyphens=False)
    before, _, rest = PAGE.read_text().partition(MARK)
    _, _, after = rest.partition("\n\n")
    return f"{before}{MARK}{paragraph}\n\n{after}"


if __name__ == "__main__":
    PAGE.write_text(page())
