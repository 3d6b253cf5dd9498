"""Quality against bits: each format's distance from the baseline, with intervals, and the choice among them."""

import math
from collections.abc import Mapping

import numpy as np

from recall.evaluation.comparison import BASELINE, Statistics, paired, verdicts
from recall.evaluation.drift import LONG
from recall.evaluation.evidence import Evidence
from recall.provenance.documents import Document
from recall.tasks.interface import Verdict


def point(arm: Evidence, exact: Evidence, settings: Statistics, verdict: Verdict) -> Document:
    """Returns an arm's bits, and its recall, perplexity and long-text KL beside those of `exact`.

    Intervals come from drawing the cases, the windows, and the blocks of the long text again.
    """
    scores = arm.scores(verdict)
    changes = [(x["nll"] - y["nll"], x["targets"]) for x, y in zip(arm.windows, exact.windows, strict=True)]
    mean, interval = _mean(changes, settings)
    found = {key: scores[key] for key in ("bits", "table_bytes", "payback_batch", "recall")} | {
        "recall_change": paired(verdicts(arm.cases, verdict), verdicts(exact.cases, verdict), settings),
        "perplexity_change": {"difference": math.expm1(mean), "interval": list(map(math.expm1, interval))},
        "overflows": scores.get("overflows", 0),
    }
    if blocks := next((row.get("blocks") for row in arm.drift if row["text"] == LONG), None):
        found["long_kl"] = dict(zip(("mean", "interval"), _mean(blocks, settings), strict=True))
    return found


def within(candidate: Document, exact: Document, tolerance: float, settings: Statistics) -> bool:
    """Returns whether a point loses at most `tolerance` of the exact score, holds perplexity, and never overflowed."""
    lost = exact["recall"]["correct"] - candidate["recall"]["correct"]
    held = candidate["perplexity_change"]["difference"] <= settings.perplexity_margin
    return lost <= tolerance * exact["recall"]["correct"] and held and not candidate["overflows"]


def fewest_bits(points: Mapping[str, Document], tolerance: float, settings: Statistics) -> str:
    """Returns the smallest format within the tolerance. The baseline always is."""
    passed = [name for name, x in points.items() if within(x, points[BASELINE], tolerance, settings)]
    return min(passed, key=lambda name: points[name]["bits"])


def _mean(parts: list[tuple[float, int]], settings: Statistics) -> tuple[float, list[float]]:
    """Returns the mean for each token of (sum, tokens) pairs, and its interval."""
    sums, counts = np.array(parts, dtype=float).T
    drawn = np.random.default_rng(settings.seed).multinomial(len(sums), [1 / len(sums)] * len(sums), settings.draws)
    return math.fsum(sums) / math.fsum(counts), settings.interval((drawn * sums).sum(1) / (drawn * counts).sum(1))
