"""What each update reads, as a function of a few numbers. None needs the text, so an audit can rebuild it."""

import random
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, TypeAdapter

from recall.data.stream import derive_seed
from recall.schema import Schema


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, turn: int) -> np.ndarray:
    return np.random.RandomState(derive_seed(seed, "order", turn) % 2**32).permutation(count)  # a frozen stream


class Curriculum(Schema):
    """Lookup episodes that grow over the first `ramp` share of the updates."""

    kind: Literal["curriculum"] = "curriculum"
    seed: int
    updates: int
    first_records: int
    last_records: int
    ramp: float

    def grown(self, index: int) -> float:
        """Slow at first: matching keys has to be learnt on easy episodes."""
        return min(index / (self.ramp * self.updates), 1) ** 2

    def records(self, index: int) -> int:
        """Between a third of the present limit and all of it; the same on every rank."""
        most = round(self.first_records + (self.last_records - self.first_records) * self.grown(index))
        return random.Random(derive_seed(self.seed, "records", index)).randint((most + 2) // 3, most)

    def describe(self, index: int) -> dict[str, Any]:
        return {"records": self.records(index)}


class Passes(Schema):
    """Shuffled passes over `count` windows, `size` for each update, going on from the `first` of them all."""

    kind: Literal["passes"] = "passes"
    seed: int
    count: int
    size: int
    first: int

    def windows(self, index: int) -> list[int]:
        places = range(self.first + index * self.size, self.first + (index + 1) * self.size)
        return [int(_shuffled(self.count, self.seed, j // self.count)[j % self.count]) for j in places]

    def describe(self, index: int) -> dict[str, Any]:
        return {"windows": self.windows(index)}


class Epochs(Schema):
    """Every example once an epoch, in batches of at least `size`.

    Examples are numbered by length, so sorting a `pool` of batches together buckets them. The batches are then
    shuffled again.
    """

    kind: Literal["epochs"] = "epochs"
    seed: int
    count: int
    size: int
    pool: int

    @property
    def per_epoch(self) -> int:
        return max(self.count // self.size, 1)

    def examples(self, index: int) -> list[int]:
        epoch, step = divmod(index, self.per_epoch)
        batch = int(_shuffled(self.per_epoch, self.seed + 1, epoch)[step])
        first = batch - batch % self.pool
        edges = (batch, batch + 1, first, min(first + self.pool, self.per_epoch))
        start, stop, pool_start, pool_stop = (edge * self.count // self.per_epoch for edge in edges)
        pool = np.sort(_shuffled(self.count, self.seed, epoch)[pool_start:pool_stop])
        return pool[start - pool_start : stop - pool_start].tolist()

    def describe(self, index: int) -> dict[str, Any]:
        return {"epoch": index // self.per_epoch + 1, "examples": self.examples(index)}


class Planned(Schema):
    """The user's own batches, the same in every epoch."""

    kind: Literal["planned"] = "planned"
    batches: list[list[int]]

    @property
    def per_epoch(self) -> int:
        return len(self.batches)

    def examples(self, index: int) -> list[int]:
        return self.batches[index % self.per_epoch]

    def describe(self, index: int) -> dict[str, Any]:
        return {"epoch": index // self.per_epoch + 1, "examples": self.examples(index)}


Order = Curriculum | Passes | Epochs | Planned


def parse_order(stored: dict[str, Any]) -> Order:
    return TypeAdapter(Annotated[Order, Field(discriminator="kind")]).validate_python(stored)
