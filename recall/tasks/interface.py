"""The interface between a task and the jobs that calibrate, train and score on it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from recall.provenance.hashing import data_sha256


@dataclass(frozen=True)
class Case:
    id: str
    prompt: str
    answer: str
    removed: bool = False  # a control: the queried record is not in the prompt
    groups: dict[str, int | str] = field(default_factory=dict, hash=False)  # what recall is broken down by


def cases_sha256(cases: Iterable[Case]) -> str:
    return data_sha256([{key: x for key, x in vars(case).items() if key != "groups"} for case in cases])
