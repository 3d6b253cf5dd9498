"""The user's own evaluation cases, read from JSONL or CSV."""

from pathlib import Path

from recall.data.records import read_records
from recall.errors import InputError
from recall.tasks.interface import Case

MAX_OWN_CASES = 100_000


def own_cases(path: Path) -> list[Case]:
    """Reads a file whose rows have a `prompt` and an `answer`, and may have an `id` and a `group`."""
    cases: dict[str, Case] = {}
    for line, row in read_records(path, ["prompt", "answer"], optional=["id", "group"]):
        place, prompt, answer = f"{path}, line {line}", row["prompt"].rstrip(" "), row["answer"].strip()
        label = f"own-{row.get('id', '').strip() or len(cases) + 1}"
        if not (prompt.strip() and answer):
            raise InputError(f"{place}: the {'answer' if prompt.strip() else 'prompt'} is empty")
        if label in cases:
            raise InputError(f"{place}: the id {label.removeprefix('own-')} is used twice")
        if len(cases) == MAX_OWN_CASES:
            raise InputError(f"{path} has more than the limit of {MAX_OWN_CASES:,} cases")
        cases[label] = Case(label, prompt, answer, groups={"own": row.get("group", "").strip() or "all"}, place=place)
    if not cases:
        raise InputError(f"{path} holds no cases")
    return list(cases.values())
