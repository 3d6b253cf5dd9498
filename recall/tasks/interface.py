"""The interface between a task and the jobs that calibrate, train and score on it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from recall.provenance.binding import Binding
from recall.provenance.hashing import data_sha256

Verdict = Callable[[str, str], bool]  # whether an output gives an answer


@dataclass(frozen=True)
class Case:
    id: str
    prompt: str
    answer: str
    removed: bool = False  # a control: the queried record is not in the prompt
    groups: dict[str, int | str] = field(default_factory=dict, hash=False)  # what recall is broken down by


def cases_sha256(cases: Iterable[Case]) -> str:
    return data_sha256([{key: x for key, x in vars(case).items() if key != "groups"} for case in cases])


class Task(Protocol):
    """A task has three splits of cases: `train`, `dev` for tuning, and `confirm` for the final figure."""

    def cases(self, split: str, samples: int | None = None) -> list[Case]:
        """Returns a split's cases, or at most `samples` of each kind."""

    def fresh(self, seed: int) -> Callable[[int], Case]:
        """Returns an endless supply of training cases, each a function of its index and the seed."""

    def is_correct(self, output: str, answer: str) -> bool: ...

    @property
    def longest(self) -> int:
        """About how many tokens the longest training case has, for the memory estimate."""

    @property
    def binding(self) -> Binding:
        """What identifies the training cases, besides the hash of their tokens."""

    def training_ids(self, binding: Binding, fresh: bool) -> tuple[int, Callable[[int], str]]:
        """Returns how many training cases a stored binding had, and the id at each index, for an audit."""
