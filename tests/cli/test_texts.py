"""A data set gives the text of its rows, however it was saved."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from hf_w8a8_cli.texts import read_text

TEXTS = ['He said, "é; {x}"', "two\nlines", "tab\there | 12"]
ROWS = [{"id": number, "Text": text} for number, text in enumerate(TEXTS)]


def table(separator, names=("id", "Text")):
    writer = csv.DictWriter(file := io.StringIO(), names, delimiter=separator, extrasaction="ignore")
    writer.writeheader()
    writer.writerows([ROWS[0], {}, *ROWS[1:]])
    return file.getvalue()


FILES = {
    "a.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "a.JSONL": "\ufeff" + "\r\n".join(map(json.dumps, [*ROWS, {"id": 9, "Text": None}])),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "list.json": json.dumps(ROWS, indent=1),
    "strings.json": json.dumps(TEXTS),
    "comma.csv": "\ufeff" + table(","),
    "semicolon.csv": "\r\n" + table(";"),
    "one.csv": table(",", ["Text"]),
    "a.tsv": table("\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_text(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_text(tmp_path / name) == "\n".join(TEXTS)


def test_a_named_column_is_read_as_far_as_needed(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"title": ["a"] * 3, "body": TEXTS}), file := tmp_path / "a.parquet")
    assert read_text(file, " Body") == "\n".join(TEXTS) and read_text(file, "body", enough=5) == TEXTS[0]
    with pytest.raises(ValueError, match=r"'title', 'body'. Name one with --text-column"):
        read_text(file)


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": ', None, "Line 2 of .* is no JSON"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', None, "no column 'text', but 'messages'"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "messages", "holds a list in row 1"),
        ("a.csv", "Export\nid,text\n1,a", None, "first line must be its header"),
        ("a.csv", "id,text\n1,a", "body", "no column 'body', but 'id', 'text'"),
        ("a.csv", "id,text\n1,a,b", None, "more cells than its header"),
        ("a.csv", "", None, "holds no text"),
        ("a.txt", "a", "text", "--text-column is for"),
        ("a.parquet", "a", None, "Parquet"),
    ],
)
def test_what_is_refused(name, content, column, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / name, column)
