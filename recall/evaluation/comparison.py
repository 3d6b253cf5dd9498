"""Arms compared case by case, and the gates that an adapted arm must pass."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from recall.errors import ProofError
from recall.evaluation.evidence import Evidence
from recall.provenance.documents import Document
from recall.schema import Schema
from recall.tasks.interface import Verdict
from recall.tasks.verdicts import is_right

BASELINE, QUANTIZED, CONTROL = "s16", "quantized", "control"
_DRAWS_AT_ONCE = 1000


class Statistics(Schema):
    draws: int = Field(ge=1, le=10**6)
    seed: NonNegativeInt
    confidence: float = Field(gt=0, lt=1)
    perplexity_margin: NonNegativeFloat

    def interval(self, draws: np.ndarray) -> list[float]:
        """The percentile interval of a bootstrap's draws."""
        tail = round((1 - self.confidence) / 2, 12)
        return np.quantile(draws, [tail, 1 - tail]).tolist()


def paired(candidate: Mapping[str, float], reference: Mapping[str, float], settings: Statistics) -> Document:
    """The difference in recall, as a share of the cases, with a percentile bootstrap interval."""
    if candidate.keys() != reference.keys():
        raise ProofError("two arms were scored on different cases")
    changes = np.array([candidate[case] - reference[case] for case in sorted(reference)])
    rng, count = np.random.default_rng(settings.seed), len(changes)
    means = [
        changes[rng.integers(0, count, (min(_DRAWS_AT_ONCE, settings.draws - done), count))].mean(1)
        for done in range(0, settings.draws, _DRAWS_AT_ONCE)
    ]
    return {
        "gains": int((changes > 0).sum()),
        "regressions": int((changes < 0).sum()),
        "difference": float(changes.mean()),
        "interval": settings.interval(np.concatenate(means)),
    }


def gate(comparison: Document, settings: Statistics) -> Document:
    rose = comparison["difference"] > 0 and comparison["interval"][0] > 0
    held = comparison["perplexity_ratio"] <= 1 + settings.perplexity_margin
    return {"passed": rose and held, "recall_rose": rose, "perplexity_held": held}


def verdicts(rows: list[Document], verdict: Verdict) -> dict[str, bool]:
    return {row["id"]: is_right(row, verdict) for row in rows if not row["removed"]}


def results(arms: dict[str, Evidence], settings: Statistics, verdict: Verdict) -> Document:
    """Compares every arm with each one before it. Gates apply to adapted arms against quantized ones."""
    scores = {name: evidence.scores(verdict) for name, evidence in arms.items()}
    right = {name: verdicts(evidence.cases, verdict) for name, evidence in arms.items()}
    suites = {
        name: {suite: verdicts(rows, verdict) for suite, rows in evidence.suites().items()}
        for name, evidence in arms.items()
    }
    comparisons, gates = {}, {}
    for reference, candidate in combinations(arms, 2):
        name = f"{candidate}_vs_{reference}"
        comparisons[name] = {
            "candidate": candidate,
            "reference": reference,
            **paired(right[candidate], right[reference], settings),
            "perplexity_ratio": scores[candidate]["perplexity"] / scores[reference]["perplexity"],
        }
        if suites[candidate]:
            ours, theirs = suites[candidate], suites[reference]
            comparisons[name]["suites"] = {suite: paired(ours[suite], theirs[suite], settings) for suite in ours}
        if reference != BASELINE and candidate != CONTROL:
            gates[name] = gate(comparisons[name], settings)
    return {"arms": scores, "comparisons": comparisons, "gates": gates}
