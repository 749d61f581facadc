"""Text files, as people save them."""

import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperquant import RequestError
from hyperquant.config.schema import Calibration
from hyperquant.text.sources import TextSource, read_corpus

TEXTS = ("One, and «two».", 'He said "three";\nthen four.')
CHAT = [{"role": "user", "content": "the mill"}, {"role": "assistant", "content": "grinds"}]


def corpus(name, content=None, **choice):
    path = Path(name).resolve()
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_corpus(TextSource("calibration", str(path), Calibration(**choice)))


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n\n".join(json.dumps({"id": 1, "Text": text}) for text in TEXTS) + '\n{"text": ""}\n'),
        ("a.JSONL", "\n".join(map(json.dumps, TEXTS))),
        ("a.json", json.dumps([{"anything": text} for text in TEXTS], indent=1)),
        ("a.json", json.dumps({"version": 1, "data": TEXTS})),
        ("a.csv", 'id,text\n1,"One, and «two»."\n,\n\n2,"He said ""three"";\nthen four."\n'),
        ("a.csv", 'Our samples;\n\nID; TEXT \n1;One, and «two».\n2;"He said ""three"";\nthen four."'),
        ("a.csv", 'text\nOne, and «two».\n"He said ""three"";\nthen four."'),
        ("a.tsv", 'text\tid\nOne, and «two».\t1\n"He said ""three"";\nthen four."\t2'),
    ],
)
def test_every_spelling_of_a_table_gives_the_same_documents(name, content, newline, bom):
    assert corpus(name, bom + content.replace("\n", newline)).documents == TEXTS


@given(
    st.lists(st.text('ab ,;"\n|é', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_is_read_back(texts, separator):
    with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert list(corpus("a.csv").documents) == texts


def test_parquet_and_a_chosen_column():
    pyarrow.parquet.write_table(pyarrow.table({"question": TEXTS, "messages": [CHAT, CHAT]}), "a.parquet")
    assert corpus("a.parquet", column="Question").documents == TEXTS
    assert corpus("a.parquet", samples=1).documents == (CHAT,)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.txt", "\n \n", "holds no text"),
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": oops}', "a.jsonl:2"),
        ("a.json", '{"text": "a"}\n{"text": "b"}', "name it .jsonl"),
        (
            "a.jsonl",
            '{"question": "a", "answer": "b"}',
            "only question, answer. Choose one with recipe.calibration.column",
        ),
        ("a.jsonl", '{"text": 5}', "neither text nor"),
        ("a.csv", "just a line\nand another", "No header"),
        ("a.csv", "id,text\n1,one, two", "more cells than the header"),
        ("a.parquet", "not parquet", "cannot be read as parquet"),
    ],
)
def test_an_unreadable_file_says_why(name, content, reason):
    with pytest.raises(RequestError, match=reason):
        corpus(name, content)
