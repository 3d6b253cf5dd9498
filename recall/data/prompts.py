"""A file of prompts: one a line, or the `prompt` field of JSONL or CSV."""

from pathlib import Path

from recall.data.records import JSON_SUFFIXES, TABLE_SUFFIXES, read_records
from recall.data.text_files import read_lines
from recall.errors import InputError


def read_prompts(path: Path) -> list[str]:
    if path.suffix.lower() in (".json", *JSON_SUFFIXES, *TABLE_SUFFIXES):
        prompts = []
        for line, record in read_records(path, ["prompt"]):
            if not record["prompt"]:
                raise InputError(f"{path}, line {line}: the prompt is empty")
            prompts.append(record["prompt"])
    else:
        prompts = [line.rstrip() for line in read_lines(path) if line.strip()]
    if not prompts:
        raise InputError(f"{path} holds no prompts")
    return prompts
