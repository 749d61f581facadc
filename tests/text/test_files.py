"""Text files, as people save them."""

import csv
import json
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperquant import RequestError
from hyperquant.core.process import callers_state
from hyperquant.text.messages import Conversation

TEXTS = ("One, and «two».", 'He said "three";\nthen four.')
CHAT = [{"role": "user", "content": "the mill"}, {"role": "assistant", "content": "grinds"}]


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
def test_every_spelling_of_a_table_gives_the_same_documents(corpus, name, content, newline, bom):
    assert corpus(name, bom + content.replace("\n", newline)).documents == TEXTS


@given(
    st.lists(st.text('ab ,;"\n|é', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_is_read_back(corpus, texts, separator):
    with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert list(corpus("a.csv").documents) == texts


def test_parquet_and_a_chosen_column(corpus):
    pyarrow.parquet.write_table(pyarrow.table({"question": TEXTS, "messages": [CHAT, CHAT]}), "a.parquet")
    assert corpus("a.parquet", column="Question").documents == TEXTS
    assert corpus("a.parquet", samples=1, column="messages").documents == (Conversation(CHAT),)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.txt", "\n \n", "holds no text"),
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": oops}', "a.jsonl:2"),
        ("a.json", '{"text": "a"}\n{"text": "b"}', "name it .jsonl"),
        (
            "a.jsonl",
            '{"title": "a", "body": "b"}',
            "only title, body. Choose one with recipe.calibration.column",
        ),
        ("a.jsonl", '{"text": 5}', "neither text nor"),
        ("a.csv", "just a line\nand another", "No header"),
        ("a.csv", "id,text\n1,one, two", "more cells than the header"),
        ("a.parquet", "not parquet", "cannot be read as parquet"),
    ],
)
def test_an_unreadable_file_says_why(corpus, name, content, reason):
    with pytest.raises(RequestError, match=reason):
        corpus(name, content)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv", "a.json", "a.jsonl"])
@pytest.mark.parametrize("text", ["text\nthe mill\n", "мельница мелет\n", "磨坊在磨面。\n"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16"])
def test_utf16_is_named(corpus, name, text, encoding):
    with pytest.raises(RequestError, match=r"not UTF-8.*UTF-16"):
        corpus(name, text.encode(encoding))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("index", [None, [7, 3], ["x", "y"]])
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_every_orient_of_pandas_gives_the_same_documents(corpus, orient, index, name):
    def documents(table, **choice):
        return corpus(name, pandas.DataFrame(table, index=index).to_json(orient=orient), **choice).documents

    assert documents({"id": [1, 2], "text": TEXTS}) == TEXTS
    assert documents({"title": ["a", "b"], "body": TEXTS}, column="body") == TEXTS
    assert documents({"messages": [CHAT, CHAT]}) == (Conversation(CHAT),) * 2
    pairs = documents({"prompt": ["the mill"] * 2, "completion": ["grinds"] * 2})
    assert [pair.messages for pair in pairs] == [CHAT, CHAT]


def test_other_tables_that_pandas_writes(corpus):
    table = pandas.DataFrame({"id": [1, 2], "text": TEXTS})
    for orient in ("index", "split", "records", "table"):
        assert corpus("a.json", table["text"].to_json(orient=orient)).documents == TEXTS
    assert corpus("a.json", json.dumps(table.to_dict() | {"id": {0: 1}})).documents == TEXTS
    assert corpus("a.json", json.dumps(table.to_dict("list"))).documents == TEXTS
    assert corpus("a.json", table[["text"]].to_json(orient="values")).documents == TEXTS
    assert corpus("a.json", table.to_json(orient="values"), column="column2").documents == TEXTS
    with pytest.raises(RequestError, match="only column1, column2"):
        corpus("a.json")
    assert corpus("a.csv", pandas.DataFrame({"messages": [CHAT]}).to_csv()).documents == (Conversation(CHAT),)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_list_in_the_only_row_is_not_taken_for_the_rows(corpus, name):
    assert corpus(name, json.dumps({"text": "the mill", "tags": ["a", "b"]})).documents == ("the mill",)


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('id,text\n1,one\n2,"two\n3,three\n', 3),
        ('id,text\n1,"one\n2,two\n3,"three"\n', 2),
        ('text,id\n"a\nb",1\n"two,2\nthree,3', 4),
        ('text\none\n"two', 3),
        ('id\ttext\n1\t"Yes" he said\n', 2),
        ('id\ttext\n1\t"one\n2\ttwo\n', 2),
    ],
)
def test_an_unclosed_quote_is_refused_by_its_line(corpus, content, line):
    with pytest.raises(RequestError, match=rf"a.csv:{line}: A quote opens .*column="):
        corpus("a.csv", content)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('id, text\n1, "one, two"\n', "one, two"),
        ('id,text\n1,a 5" nail\n', 'a 5" nail'),
        ('text\nf(a,b) costs 1,000, or "so"\n', 'f(a,b) costs 1,000, or "so"'),
        ("type,content\ntext,the mill\n", "the mill"),
    ],
)
def test_text_in_a_csv_file_is_kept_as_it_was_typed(corpus, content, text):
    assert corpus("a.csv", content).documents == (text,)


@pytest.mark.parametrize("title", ["Text", "Content,", "Prompt\n", "Text, March", "Text,2024", "Conversations\nMarch"])
def test_a_title_that_looks_like_a_header_needs_a_column(corpus, title):
    with pytest.raises(RequestError, match=r"both look like the header.*recipe.calibration.column="):
        corpus("a.csv", f"{title}\nid,text\n1,one\n2,two\n")
    found = corpus("a.csv", column="text")
    assert found.documents == ("one", "two")
    assert "left out as a title" in found.warnings[0]


def test_a_title_above_a_header_of_unusual_names_needs_a_column(corpus):
    with pytest.raises(RequestError, match="Line 1 and line 2"):
        corpus("a.csv", "Text\nid,body\n1,one\n")
    assert corpus("a.csv", column="body").documents == ("one",)


def test_the_callers_csv_limit_is_neither_changed_nor_in_the_way(corpus):
    before = csv.field_size_limit(10)
    try:
        with callers_state():
            found = corpus("a.csv", f'id,text\n1,"{"a" * 200_000}"\n2,b', samples=1)
        assert (found.documents, csv.field_size_limit()) == (("a" * 200_000,), 10)
    finally:
        csv.field_size_limit(before)


@pytest.mark.parametrize("code", ["def f():\n    return 1", "    a = 1\n    b = 2", "\tif a:\n\t\tb", "  a:\n   * b"])
def test_code_keeps_its_indentation(corpus, code):
    assert corpus("a.txt", code + "\n").documents == (code,)
    assert corpus("a.jsonl", [{"text": f"\n{code}\n"}]).documents == (code,)
    assert corpus("a.csv", f'id,text\n1,"{code}"').documents == (code,)


def test_padding_is_not_indentation(corpus):
    assert corpus("a.txt", "mill . \n \n = Bread = \n It is old . \n").documents == ("mill .\n= Bread =\nIt is old .",)
    assert corpus("a.jsonl", ["  one ", " two\nthree"]).documents == ("one", "two\nthree")


@pytest.mark.parametrize("indent", [None, 2])
def test_json_lines_that_are_one_array_give_its_rows(indent, corpus):
    assert corpus("a.jsonl", json.dumps([{"text": text} for text in TEXTS], indent=indent) + "\n").documents == TEXTS


def test_a_table_past_the_limit_of_columns_is_refused(corpus):
    with pytest.raises(RequestError, match="50,001 columns"):
        corpus("a.csv", "text" + ",a" * 50_000 + "\nthe mill" + ",1" * 50_000)
