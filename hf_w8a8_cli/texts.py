"""The text in a file that users name: plain text, or one column of a data set."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

MAX_CHARACTERS = 2**26
_REMEDY = "Save it in UTF-8, as plain text, JSON Lines or CSV."


def read_text(path: Path, column: str | None = None, enough: int | None = None) -> str:
    """The same with any line ends, a BOM, or blank space around it. A data set's rows go on lines of their own.

    Of a data set, rows past `enough` characters are not read.
    """
    path, kind = path.expanduser(), path.suffix.lower()
    if column is not None and kind not in (*_READERS, ".parquet"):
        raise ValueError(f"--text-column is for {', '.join(_READERS)} and .parquet files, unlike {path}.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            if kind == ".parquet" or kind in _READERS:
                rows = _parquet_rows(path) if kind == ".parquet" else _READERS[kind](file)
                text = _joined(
                    _cells(rows, (column or "text").strip().casefold(), path),
                    min(enough or MAX_CHARACTERS, MAX_CHARACTERS),
                )
            else:
                text = file.read(MAX_CHARACTERS + 1)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no file {path}. Pass a few pages of plain text.") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}). {_REMEDY}") from None
    except (csv.Error, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is no valid {kind} file: {error}") from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{path} has more than {MAX_CHARACTERS:,} characters. A few pages are enough.")
    if "\0" in text:
        raise ValueError(f"{path} holds null characters, so it is binary or UTF-16. {_REMEDY}")
    if not text.strip():
        raise ValueError(f"{path} holds no text.")
    return text.strip()


def _joined(texts: Iterable[str], enough: int) -> str:
    taken, length = [], -1
    for text in texts:
        taken.append(text.strip().replace("\r\n", "\n"))
        if (length := length + len(taken[-1]) + 1) > enough:
            break
    return "\n".join(taken)


def _cells(rows: Iterable[Any], column: str, path: Path) -> Iterator[str]:
    for number, row in enumerate(rows, 1):
        cells = row if isinstance(row, Mapping) else {"text": row}
        cells = {str(name).strip().casefold(): value for name, value in cells.items() if name}
        if not any(value.strip() if isinstance(value, str) else value for value in cells.values()):
            continue
        if column not in cells:
            raise ValueError(
                f"Row {number} of {path} has no column {column!r}, but {', '.join(map(repr, cells))}. Name one with "
                "--text-column. A table's first line must be its header."
            )
        if not isinstance(text := cells[column] or "", str):
            raise ValueError(
                f"The column {column!r} of {path} holds a {type(text).__name__} in row {number}, not text."
            )
        if text.strip():
            yield text


def _json_lines(file: TextIO) -> Iterator[Any]:
    for number, line in enumerate(file, 1):
        try:
            yield from [json.loads(line)] if line.strip() else ()
        except json.JSONDecodeError as error:
            raise ValueError(f"Line {number} of {file.name} is no JSON: {error.msg}.") from None


def _json(file: TextIO) -> Iterator[Any]:
    """A list of rows, or JSON Lines. The `datasets` library writes those under either extension."""
    is_list = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_list and len(whole := file.read(MAX_CHARACTERS + 1)) > MAX_CHARACTERS:
        raise ValueError(f"{file.name} has more than {MAX_CHARACTERS:,} characters. Save it as JSON Lines.")
    yield from json.loads(whole) if is_list else _json_lines(file)


def _table(file: TextIO) -> Iterator[Any]:
    """The header shows the separator. With one column there is none, and a comma belongs to the text."""
    csv.field_size_limit(MAX_CHARACTERS)
    header = next((line for line in file if line.strip(",;\t \n")), "")
    separator = max("\0,;\t|", key=header.count).replace("\0", "\x1f")
    names = next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])
    for number, row in enumerate(csv.reader(file, delimiter=separator, skipinitialspace=True), 1):
        if any(cell.strip() for cell in row[len(names) :]):
            raise ValueError(
                f"Row {number} of {file.name} has more cells than its header. Quote texts with separators."
            )
        yield dict(zip(names, [*row, *[""] * len(names)], strict=False))


def _parquet_rows(path: Path) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile  # it is slow to import

    for batch in ParquetFile(path).iter_batches(batch_size=256):
        yield from batch.to_pylist()


_READERS = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table, ".tsv": _table}
