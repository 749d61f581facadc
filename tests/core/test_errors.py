"""Text that a message quotes is never cut in mid-word."""

import pytest

from hyperquant.core.errors import first_line, shorten
from hyperquant.core.programs import cause_in


@pytest.mark.parametrize(
    ("text", "limit", "expected"),
    [
        ("just  as long", 13, "just  as long"),
        ("the word ends here too", 18, "the word ends here [...]"),
        ("the word ends here too", 17, "the word ends [...]"),
        ("it cannot read config.json now", 23, "it cannot read [...]"),
        ("at /models/llama/config.json", 20, "at /models/llama [...]"),
        ("größere Wörter überall", 17, "größere Wörter [...]"),
        ("x" * 1000, 5, "xxxxx [...]"),
    ],
)
def test_long_text_is_cut_between_words(text, limit, expected):
    assert shorten(text, limit) == expected


@pytest.mark.parametrize("quote", [lambda text: first_line(OSError(text)), cause_in])
@pytest.mark.parametrize("start", ["", "ValueError: "])
def test_a_quoted_error_ends_with_a_whole_word(quote, start):
    assert quote(start + "quantization " * 100).endswith(" quantization [...]")
