"""Writes a small task for a chat model: rewrite a date as YYYY-MM-DD.

    python examples/make_dates.py FOLDER

It writes train.jsonl and validation.jsonl, which share no date. The files are the same every time.
"""

import json
import random
import sys
from datetime import date, timedelta
from pathlib import Path

SEED, SIZES = 0, {"train": 96, "validation": 100}
FIRST, DAYS = date(1950, 1, 1), 36_500
FORMS = ("{d.day} {d:%B} {d.year}", "{d:%B} {d.day}, {d.year}", "{d:%b} {d.day} {d.year}", "{d.month}/{d.day}/{d.year}")


def row(day: date, form: str) -> dict[str, list[dict[str, str]]]:
    turns = {"system": "ISO dates.", "user": form.format(d=day), "assistant": day.isoformat()}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def main(folder: str) -> None:
    rng = random.Random(SEED)
    days = (FIRST + timedelta(count) for count in rng.sample(range(DAYS), sum(SIZES.values())))
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, size in SIZES.items():
        rows = [row(next(days), rng.choice(FORMS)) for _ in range(size)]
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
