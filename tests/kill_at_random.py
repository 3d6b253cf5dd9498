"""Kills runs at random instants, resumes them, and compares each result with an unbroken run's.

python -m tests.kill_at_random --kills 50 +experiment=resurface_more size=quick
"""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.helpers import assert_same_result
from tests.processes import Process

_UNHURRIED = 24 * 3600


def _place(out):
    """How far the run had come."""
    for pattern, place in (
        ("evaluation", "evaluation"),
        ("resurface_more/stage.json", "evaluation"),
        (".smoke", "a smoke run"),
        ("resurface_more", "resurface_more"),
        ("resurface/stage.json", "between the stages"),
        ("resurface", "resurface"),
        ("pretrain", "pretrain"),
        ("report.json", "calibration or the first smoke run"),
    ):
        if (out / pattern).exists():
            return place
    return "start-up"


def kill_runs(arguments, kills, seed, folder):
    """Returns where the kills fell, and how many runs were finished and found equal."""
    rng, places, runs = random.Random(seed), Counter(), 0
    unbroken = Process([*arguments, f"out={folder / 'unbroken'}"]).until_open()
    started = time.monotonic()
    status, log = unbroken.wait(_UNHURRIED)
    assert status == 0, log
    duration = time.monotonic() - started
    while places.total() < kills:
        out, status = folder / f"killed-{runs}", None
        while status != 0:
            process = Process([*arguments, f"out={out}", "resume=auto"])
            if rng.random() > 0.1:  # or most kills would fall while the inputs are still being read
                process.until_open()
            status, log = process.wait(rng.uniform(0, 0.4 * duration) if places.total() < kills else _UNHURRIED)
            assert status in (0, -signal.SIGKILL), log
            places[_place(out)] += status != 0
        assert_same_result(out, folder / "unbroken")
        status, log = Process(["+experiment=audit", f"run={out}"]).wait(_UNHURRIED)
        assert status == 0, log
        runs += 1
    return places, runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="+")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        places, runs = kill_runs(options.overrides, options.kills, options.seed, Path(scratch))
    print(f"{places.total()} kills in {runs} runs; every run equals the unbroken one and passes its audit")
    for place, count in places.most_common():
        print(f"  {count:3} {place}")
