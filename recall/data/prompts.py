"""A file of prompts: one a line, or the `prompt` field of JSONL or CSV."""

from collections.abc import Iterator
from pathlib import Path

from recall.data.records import JSON_SUFFIXES, TABLE_SUFFIXES, read_records
from recall.data.text_files import read_lines
from recall.errors import InputError


def each_prompt(path: Path) -> Iterator[str]:
    if path.suffix.lower() in (".json", *JSON_SUFFIXES, *TABLE_SUFFIXES):
        for line, record in read_records(path, ["prompt"]):
            if not record["prompt"]:
                raise InputError(f"{path}, line {line}: the prompt is empty")
            yield record["prompt"]
    else:
        yield from (line.rstrip() for line in read_lines(path) if line.strip())


def read_prompts(path: Path) -> list[str]:
    if not (prompts := list(each_prompt(path))):
        raise InputError(f"{path} holds no prompts")
    return prompts
