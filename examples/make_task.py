"""Writes a small task that is not the benchmark's: find the shelf of a parcel in a depot's log.

    python examples/make_task.py parcels.jsonl [ROWS]

Its numbers have six digits, because the bundled bases can look up nothing else. The file follows from ROWS alone.
"""

import json
import random
import sys
from pathlib import Path

SEED, ROWS = 0, 2000
LOG_LINES = range(24, 57)
NUMBERS = range(100_000, 1_000_000)


def row(rng: random.Random) -> dict[str, str]:
    count = rng.choice(LOG_LINES)
    shelves = dict(zip(rng.sample(NUMBERS, count), rng.sample(NUMBERS, count), strict=True))
    parcel = rng.choice(list(shelves))
    return {
        "context": "\n".join(f"parcel {number} on {shelf};" for number, shelf in shelves.items()),
        "question": f"A caller wants parcel {parcel}, which is on",
        "answer": str(shelves[parcel]),
        "group": "short log" if count < 40 else "long log",
    }


def main(path: str, rows: str = str(ROWS)) -> None:
    rng = random.Random(SEED)
    Path(path).write_text("".join(json.dumps(row(rng)) + "\n" for _ in range(int(rows))))


if __name__ == "__main__":
    main(*sys.argv[1:])
