"""Rows with named fields from JSONL or CSV, as people really save them. Files are read a line at a time."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from recall.data.text_files import read_lines
from recall.errors import InputError

JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson"), (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_LONGEST_CELL = 2**30
_TITLE_ROWS = 20  # how far down the header may stand
_SURROGATE = re.compile("[\ud800-\udfff]")  # from a broken JSON escape

Record = tuple[int, dict[str, str]]  # the line that it ends on, and its fields
_Row = tuple[int, list[tuple[str, object]]]


def _name(cell: str) -> str:
    return cell.strip().lower()


def read_records(path: Path, fields: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Record]:
    """Field names match in any letter case; other fields and empty rows are passed over."""
    if path.suffix.lower() == ".json":
        raise InputError(f"{path}: save JSON as .jsonl, with one object on each line")
    rows = _json_rows(path) if path.suffix.lower() in JSON_SUFFIXES else _table_rows(path, fields)
    for line, pairs in rows:
        record = {}
        for field in (*fields, *optional):
            values = [value for name, value in pairs if _name(name) == field]
            if field in optional and values in ([], [None]):
                continue
            if len(values) != 1:
                raise InputError(f"{path}, line {line}: {'more than one' if values else 'no'} {field!r} field")
            if type(values[0]) not in (str, int) or _SURROGATE.search(str(values[0])):
                raise InputError(f"{path}, line {line}: {field!r} must be text, not {json.dumps(values[0]):.80}")
            record[field] = str(values[0])
        yield line, record


def _json_rows(path: Path) -> Iterator[_Row]:
    for line, content in enumerate(read_lines(path), start=1):
        if content.strip():
            try:
                row = json.loads(content, parse_float=str)  # an answer of 2.50 keeps its digits
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line}, is not one JSON object: {error}") from error
            if not isinstance(row, dict):
                raise InputError(f"{path}, line {line}, is not a JSON object")
            yield line, list(row.items())


def _table_rows(path: Path, fields: Sequence[str]) -> Iterator[_Row]:
    """The separator is the one under which a header with all the fields appears."""
    csv.field_size_limit(_LONGEST_CELL)
    rest = read_lines(path)
    lines = list(islice(rest, _TITLE_ROWS))
    found = (
        (skipped, separator, header)
        for skipped, line in enumerate(lines)
        for separator in _SEPARATORS
        for header in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if set(fields) <= set(map(_name, header))
    )
    skipped, separator, header = next(found, (0, "", []))
    if not header:
        raise InputError(
            f"{path} has no header with the column(s) {', '.join(fields)} in its first {_TITLE_ROWS} lines"
        )
    padded = f"{separator} " in lines[skipped]  # as typed by hand: "id, prompt"
    reader = csv.reader(chain(lines[skipped + 1 :], rest), delimiter=separator, skipinitialspace=padded, strict=True)
    try:
        for cells in reader:
            line = skipped + 1 + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{path}, line {line}: more cells than columns; quote text that holds {separator!r}")
            if any(cell.strip() for cell in cells) and cells != header:
                yield line, list(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + 1 + reader.line_num}: broken quoting ({error})") from error
