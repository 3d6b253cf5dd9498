"""How files were read under `data.reading=1`. It is kept so that the runs made that way resume and replay."""

import re
from collections.abc import Iterator
from pathlib import Path

from recall.data.layouts import Row
from recall.data.records import RECORD_SUFFIXES, read_records
from recall.data.splits import Splits
from recall.data.text_files import read_lines, suffix
from recall.errors import InputError

_SPLIT_NAME = re.compile(r"(?:^|[^a-z])(train|val|dev|test)(?:ing|id|idation)?(?:[^a-z]|$)")


def splits(paths: list[Path]) -> Splits:
    """A split's name counted anywhere in a file's name, and only if both training and validation had one."""

    def named(*names: str) -> list[Path]:
        found = (_SPLIT_NAME.search(x.stem.lower()) or _SPLIT_NAME.fullmatch(x.parent.name.lower()) for x in paths)
        return [path for path, name in zip(paths, found, strict=True) if name and name[1] in names]

    train, validation = named("train"), named("val", "dev")
    return Splits(train, validation, [], []) if train and validation else Splits(paths, [], [], [])


def rows(path: Path, answers: bool, context: bool) -> Iterator[Row]:
    """Only `prompt` and `answer` were known, an answer was stripped, and `context` counted in training pairs alone."""
    if not answers and suffix(path) not in RECORD_SUFFIXES:
        yield from (Row(str(path), line.rstrip(), [], []) for line in read_lines(path) if line.strip())
        return
    for place, fields, _ in read_records(path, ["prompt"], ["answer"], any_separator=True):
        prompt, answer, before, label, group = (
            "" if fields.get(name) is None else str(fields[name])
            for name in ("prompt", "answer", "context", "id", "group")
        )
        if not prompt or (answers and not answer.strip()):
            raise InputError(f"{place}: the prompt or the answer is empty")
        if context:
            prompt = "\n\n".join(filter(None, (before.strip(), prompt.strip(" "))))
        yield Row(place, prompt, [], [answer.strip()] * answers, label.strip(), group.strip())
