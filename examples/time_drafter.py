"""Times greedy generation with and without a drafter, one prompt at a time, and compares the texts.

python examples/time_drafter.py TEACHER DRAFTER PROMPTS --tokens 32 --blocks 1 2 5
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

import recall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher")
    parser.add_argument("drafter")
    parser.add_argument("prompts", type=Path, help="one a line, or the speculation.jsonl of a drafter's run")
    parser.add_argument("--first", type=int, help="time only this many of the prompts")
    parser.add_argument("--tokens", type=int, default=32, help="new tokens after each prompt")
    parser.add_argument("--blocks", type=int, nargs="+", default=[5], help="values of draft_tokens to time")
    parser.add_argument("--confidence", type=float, default=0.0, help="the value of draft_confidence")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    teacher, drafter = (recall.load(source, device=given.device) for source in (given.teacher, given.drafter))
    prompts = list(filter(None, given.prompts.read_text(encoding="utf-8").split("\n")))[: given.first]
    if given.prompts.suffix == ".jsonl":
        prompts = [json.loads(line)["prompt"] for line in prompts]

    def timed(prompt: str, tokens: int, block: int) -> tuple[float, list[str]]:
        start = time.perf_counter()
        if block:
            text = teacher.generate(
                [prompt], tokens, draft=drafter, draft_tokens=block, draft_confidence=given.confidence
            )
        else:
            text = teacher.generate([prompt], tokens)
        return time.perf_counter() - start, text

    timed(prompts[0], 4, 2)  # the first call reads weights and compiles kernels
    # The ways take turns, so that a change in the machine's load reaches them all.
    rows = [[timed(prompt, given.tokens, block) for block in (0, *given.blocks)] for prompt in prompts]
    seconds = np.array([[taken for taken, _ in row] for row in rows])
    resampled = seconds[np.random.default_rng(0).integers(0, len(rows), (10_000, len(rows)))].sum(1)
    print(f"teacher alone: {seconds[:, 0].mean():.3f} s a prompt")
    for way, block in enumerate(given.blocks, start=1):
        low, high = np.quantile(resampled[:, 0] / resampled[:, way], [0.025, 0.975])
        same = sum(row[way][1] == row[0][1] for row in rows)
        print(
            f"blocks of {block}: speed-up {seconds[:, 0].sum() / seconds[:, way].sum():.2f} [{low:.2f}, {high:.2f}], "
            f"the same text for {same} of {len(rows)} prompts"
        )


if __name__ == "__main__":
    main()
