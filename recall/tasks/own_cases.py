"""Cases from the user's files. Every job that takes a file of prompts gets them from `FileReader`."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from recall.data import first_reading
from recall.data.layouts import Row, read_rows
from recall.errors import InputError
from recall.provenance.hashing import data_sha256
from recall.tasks.interface import Case
from recall.tasks.verdicts import final_number

MAX_OWN_CASES = 100_000


def content_key(case: Case) -> str:
    """Returns a hash of the prompt that is the same for its copies in another letter case or spacing."""
    return data_sha256(" ".join(unicodedata.normalize("NFKC", case.prompt).casefold().split()))


def _joined(prompt: str, answer: str) -> tuple[str, str]:
    """Moves the spaces at a prompt's end to its answer, where tokenizers want them.

    Within a line they shrink to the one that encoding adds. At the start of a line they are indentation, and stay.
    """
    bare = prompt.rstrip(" ")
    answer = prompt[len(bare) :] + answer
    if bare[-1].isspace() or answer.lstrip(" ")[:1].isspace():
        return bare, answer.rstrip(" ")
    return bare, answer.strip(" ")


@dataclass(frozen=True)
class FileReader:
    """Reads files as the `data` settings say. A case's id and group are those of its row, and may be empty."""

    verdict: str = "prefix"
    as_chat: bool = False
    reading: int = 2

    def _case(self, row: Row) -> Case:
        first, *others = row.answers or [""]
        prompt, answer = (row.prompt.rstrip(" "), first) if row.messages else _joined(row.prompt, first)
        if self.verdict == "last_number" and any(final_number(each) is None for each in row.answers):
            raise InputError(f"{row.place}: the answer holds no number, which data.verdict=last_number needs")
        return Case(
            row.id,
            prompt,
            answer if row.answers else "",
            groups={"own": row.group or "all"},
            others=others,
            messages=row.messages,
            agreement=not row.answers,
            verdict=self.verdict if self.reading > 1 else None,
            place=row.place,
        )

    def cases(self, path: Path) -> Iterator[Case]:
        """Yields a case for each row, with or without an answer."""
        return map(self._case, read_rows(path, None, self.as_chat))

    def pairs(self, path: Path, context: bool = True) -> Iterator[Case]:
        """Refuses a row without an answer. `context` matters to the first reading alone."""
        if self.reading == 1:
            rows = first_reading.rows(path, True, context)
            return (self._case(row._replace(prompt=row.prompt.rstrip(" "))) for row in rows)
        return map(self._case, read_rows(path, True, self.as_chat))

    def prompts(self, path: Path) -> Iterator[Case]:
        """Yields the prompts just as they are written, and reads no answers."""
        rows = first_reading.rows(path, False, False) if self.reading == 1 else read_rows(path, False, self.as_chat)
        return (Case(row.id, row.prompt, "", messages=row.messages, place=row.place) for row in rows)


def own_cases(path: Path, reader: FileReader) -> list[Case]:
    """Reads the file of `evaluation.own_cases`, all of whose rows are scored."""
    cases: dict[str, Case] = {}
    for case in reader.pairs(path, context=False):
        if (label := f"own-{case.id or len(cases) + 1}") in cases:
            raise InputError(f"{case.place}: the id {label.removeprefix('own-')} is used twice")
        if len(cases) == MAX_OWN_CASES:
            raise InputError(f"{path} has more than the limit of {MAX_OWN_CASES:,} cases")
        cases[label] = replace(case, id=label)
    if not cases:
        raise InputError(f"{path} holds no cases")
    return list(cases.values())
