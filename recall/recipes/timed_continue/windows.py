"""What a timed continuation reads: shuffled passes over disjoint windows."""

from dataclasses import dataclass
from typing import Any, Literal

from recall.data.orders import shuffled
from recall.data.tokens import Tokens
from recall.recipes.pretrain.mixture import PROSE, Microbatch, prose_rows
from recall.schema import Schema


class Passes(Schema):
    """Shuffled passes over `count` windows, `size` for each update, going on from the `first` of them all."""

    kind: Literal["passes"] = "passes"
    seed: int
    count: int
    size: int
    first: int

    def windows(self, index: int) -> list[int]:
        places = range(self.first + index * self.size, self.first + (index + 1) * self.size)
        return [int(shuffled(self.count, self.seed, j // self.count)[j % self.count]) for j in places]

    def describe(self, index: int) -> dict[str, Any]:
        return {"windows": self.windows(index)}


@dataclass(frozen=True)
class WindowStream:
    """Disjoint windows of `length` tokens, `microbatch` at a time."""

    order: Passes
    ranks: int
    microbatch: int
    prose: Tokens
    length: int

    def describe(self, index: int) -> dict[str, Any]:
        return self.order.describe(index)

    def batch(self, index: int, rank: int) -> list[Microbatch]:
        starts = [window * self.length for window in self.order.windows(index)[rank :: self.ranks]]
        parts = (starts[first : first + self.microbatch] for first in range(0, len(starts), self.microbatch))
        return [{PROSE: prose_rows(self.prose, part, self.length)} for part in parts]
