"""The multi-key recall benchmark: look up one six-digit value among many records."""

import random
import re
from dataclasses import dataclass

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from recall.data.windows import evenly_spaced
from recall.schema import Schema

# (record, prompt). The forms are the benchmark's definition, which is why they are not settings.
FORMS = (
    ("{k}: {v}", "Key-value records:\n{records}\n\nLookup the value for key {key}.\nValue:"),
    ("Key {k} has value {v}.", "{records}\n\nQuestion: What is the value of key {key}?\nAnswer:"),
    ("{k} -> {v}", "Dictionary:\n{records}\n\nReturn the stored value.\n{key} ->"),
)
SIX_DIGITS = range(100_000, 1_000_000)
_STANDALONE = re.compile(r"(?<!\d)\d{6}(?!\d)")


class Split(Schema):
    """How one split's cases are drawn. Bands are half-open."""

    seed: int
    samples: PositiveInt  # cases for each record count and form
    records: list[PositiveInt] = Field(min_length=1)
    keys: tuple[int, int]
    values: list[tuple[int, int]]
    control: tuple[NonNegativeInt, NonNegativeInt] | None  # key and value bases; None for training

    @model_validator(mode="after")
    def _bands_can_fill_a_case(self) -> "Split":
        if len(set(self.records)) < len(self.records):
            raise ValueError("a record count is listed twice")
        controls = [(base, base + self.samples) for base in self.control or ()]
        bands = sorted([self.keys, *self.values, *controls])
        edges = [SIX_DIGITS.start, *(edge for band in bands for edge in band), SIX_DIGITS.stop]
        if edges != sorted(edges):
            raise ValueError("the key, value and control bands must be six-digit ranges that do not overlap")
        if max(self.records) > min(self.keys[1] - self.keys[0], sum(b - a for a, b in self.values)):
            raise ValueError(f"the bands hold fewer than {max(self.records)} keys or values")
        return self


@dataclass(frozen=True)
class Case:
    id: str
    prompt: str
    answer: str
    removed: bool = False  # a control: the queried record is not in the prompt


def _prompt(form: int, pairs: list[tuple[int, int]], key: int) -> str:
    record, prompt = FORMS[form]
    return prompt.format(records="\n".join(record.format(k=k, v=v) for k, v in pairs), key=key)


def case_ids(name: str, records: list[int], samples: int) -> list[str]:
    forms = range(len(FORMS))
    return [f"resurface-{name}-n{n}-t{form}-s{sample}" for n in records for form in forms for sample in range(samples)]


def make_cases(name: str, split: Split, samples: int | None = None) -> list[Case]:
    """Each case of an evaluation split is followed by its `-removed` twin.

    `samples` keeps that many for each record count and form, evenly spaced, and as they are in the whole split.
    """
    kept = set(evenly_spaced(split.samples, samples or split.samples))
    rng = random.Random(split.seed)
    pool = [value for band in split.values for value in range(*band)]
    cases, labels = [], iter(case_ids(name, split.records, split.samples))
    for count in split.records:
        for form in range(len(FORMS)):
            for sample in range(split.samples):
                label, keys = next(labels), rng.sample(range(*split.keys), count)
                pairs = list(zip(keys, rng.sample(pool, count), strict=True))
                swept = sample * (count - 1) // max(split.samples - 1, 1)
                position = rng.randrange(count) if split.control is None else swept
                if sample not in kept:
                    continue
                key, value = pairs[position]
                cases.append(Case(label, _prompt(form, pairs, key), str(value)))
                if split.control is not None:
                    pairs[position] = (split.control[0] + sample, split.control[1] + sample)
                    cases.append(Case(f"{label}-removed", _prompt(form, pairs, key), str(value), True))
    return cases


def is_correct(output: str, answer: str) -> bool:
    """The first standalone six-digit number must be the answer."""
    first = _STANDALONE.search(output)
    return first is not None and first.group() == answer
