"""Turning prompts and answers into examples whose answer tokens are scored."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from recall.data.examples import Example, Examples
from recall.errors import InputError
from recall.models.tokenizer import Tokenizer
from recall.tasks.interface import Case


def encode_cases(cases: list[Case], tokenizer: Tokenizer) -> list[Example]:
    examples = []
    for case in cases:
        prompt, whole = tokenizer.encode_all([case.prompt, f"{case.prompt} {case.answer}"])
        if whole[: len(prompt)] != prompt or len(whole) == len(prompt):
            raise InputError(f"this tokenizer merges the end of the prompt with the answer in {case.id}")
        examples.append(Example(torch.tensor(whole), len(prompt)))
    return examples


class Pair(NamedTuple):
    prompt: str  # behind its context
    answer: str
    place: str


def case_pairs(cases: Iterable[Case]) -> list[Pair]:
    return [Pair(case.prompt, case.answer, case.id) for case in cases if not case.removed]


def encode_pairs(pairs: Iterable[Pair], tokenizer: Tokenizer, ending: list[int], longest: int) -> Examples:
    """Encodes each prompt, a space unless the prompt ends a line, its answer, and `ending`."""

    def encode(pair: Pair) -> tuple[list[int], list[int]]:
        answer = pair.answer if pair.prompt[-1].isspace() else f" {pair.answer}"
        prompt, whole = tokenizer.encode_all([pair.prompt, pair.prompt + answer])
        # Generation starts from the prompt's own tokens, so no token may span the join.
        ids = (whole[len(prompt) :] if whole[: len(prompt)] == prompt else tokenizer.encode(answer)) + ending
        if not (prompt and ids) or len(prompt + ids) > longest:
            raise InputError(f"{pair.place}: the pair has {len(prompt + ids):,} tokens; max_tokens is {longest:,}")
        return prompt, ids

    return Examples(map(encode, pairs))
