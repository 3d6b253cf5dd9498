"""An arm's folder: the rows of evidence, and the scores that follow from them."""

from dataclasses import dataclass
from pathlib import Path

from recall.evaluation.metrics import Perplexity, Recall
from recall.provenance.documents import Document, read_manifest, read_rows, write_manifest, write_rows

CASES, WINDOWS, SCORES = "cases.jsonl", "windows.jsonl", "scores.json"


@dataclass(frozen=True)
class Evidence:
    cases: list[Document]
    windows: list[Document]
    cache_bytes: int  # one sequence, and the tables

    @classmethod
    def read(cls, folder: Path) -> "Evidence":
        scores = read_manifest(folder / SCORES, "scores")
        return cls(read_rows(folder / CASES), read_rows(folder / WINDOWS), scores["cache_bytes"])

    def write(self, folder: Path) -> None:
        write_rows(folder / CASES, self.cases)
        write_rows(folder / WINDOWS, self.windows)
        write_manifest(folder / SCORES, "scores", self.scores(), [folder / CASES, folder / WINDOWS])

    def scores(self) -> Document:
        """Outputs are judged anew; a row's own `correct` is not trusted."""
        perplexity, recall, removed = Perplexity(), Recall(), Recall()
        for row in self.windows:
            perplexity.update(row["nll"], row["targets"])
        for row in self.cases:
            (removed if row["removed"] else recall).update(row["output"], row["answer"])
        return {
            "perplexity": float(perplexity.compute()),
            "targets": int(perplexity.targets),
            "cache_bytes": self.cache_bytes,
            "recall": recall.tally(),
            "removed": removed.tally(),
        }
