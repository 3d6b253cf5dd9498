"""An arm's folder: the rows of evidence, and the scores that follow from them."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from recall.evaluation.drift import summarize_drift
from recall.evaluation.metrics import Perplexity, Recall
from recall.models.cache import Cache
from recall.provenance.documents import Document, read_manifest, read_rows, write_manifest, write_rows
from recall.tasks.interface import Verdict

CASES, WINDOWS, EXTRA, DRIFT, SCORES = "cases.jsonl", "windows.jsonl", "suites.jsonl", "drift.jsonl", "scores.json"


def cache_sizes(cache: Cache) -> dict[str, int]:
    """Returns the bytes of a cache for one sequence. `cache_bytes` is the sum of the next two."""
    return {
        "cache_bytes": cache.nbytes,
        "sequence_bytes": cache.sequence_bytes,
        "table_bytes": cache.nbytes - cache.sequence_bytes,
        "prompt_bytes": cache.prompt_bytes,
    }


@dataclass(frozen=True)
class Evidence:
    cases: list[Document]
    windows: list[Document]
    sizes: dict[str, int]
    extra: list[Document] = field(default_factory=list)  # the cases of the suites
    drift: list[Document] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Evidence":
        scores = read_manifest(folder / SCORES, "scores")
        cases, windows, extra, drift = (
            read_rows(folder / name) if name in scores["files"] else [] for name in (CASES, WINDOWS, EXTRA, DRIFT)
        )
        return cls(cases, windows, {key: x for key, x in scores.items() if key.endswith("_bytes")}, extra, drift)

    def write(self, folder: Path, verdict: Verdict) -> None:
        parts = {CASES: self.cases, WINDOWS: self.windows, EXTRA: self.extra, DRIFT: self.drift}
        files = {folder / name: rows for name, rows in parts.items() if rows}
        for path, rows in files.items():
            write_rows(path, rows)
        write_manifest(folder / SCORES, "scores", self.scores(verdict), files)

    def suites(self) -> dict[str, list[Document]]:
        found = defaultdict(list)
        for row in self.extra:
            found[next(iter(row["groups"]))].append(row)
        return found

    def scores(self, verdict: Verdict) -> Document:
        """Outputs are judged anew; a row's own `correct` is not trusted."""
        perplexity, recall, removed = Perplexity(), Recall(), Recall()
        for row in self.windows:
            perplexity.update(row["nll"], row["targets"])
        for row in self.cases:
            (removed if row["removed"] else recall).update(verdict(row["output"], row["answer"]))
        details = {"recall_by": self._breakdown(verdict), **summarize_drift(self.drift)}
        return {
            "perplexity": float(perplexity.compute()),
            "targets": int(perplexity.targets),
            **self.sizes,
            "recall": recall.tally(),
            "removed": removed.tally(),
            **{key: value for key, value in details.items() if value},
        }

    def _breakdown(self, verdict: Verdict) -> Document:
        groups: dict[str, dict[str, Recall]] = defaultdict(lambda: defaultdict(Recall))
        for row in self.cases + self.extra:
            for key, value in () if row["removed"] else row.get("groups", {}).items():
                groups[key][str(value)].update(verdict(row["output"], row["answer"]))
        return {key: {value: metric.tally() for value, metric in each.items()} for key, each in groups.items()}
