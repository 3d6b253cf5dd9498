"""Greedy speculative decoding: a drafter proposes a block, and the teacher keeps what it would have said itself."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from recall.errors import InputError
from recall.models.base import Base
from recall.models.cache import Cache
from recall.models.generation import prefill
from recall.models.variant import Variant

BLOCK = 5
Runner = tuple[Base, Variant]


class Speculated(NamedTuple):
    tokens: list[int]  # up to but not including EOS
    accepted: list[int]  # of each block


def require_same_tokenizer(teacher: Base, drafter: Base) -> None:
    if teacher.tokenizer.serialized() != drafter.tokenizer.serialized():
        names = (each.origin["source"] for each in (drafter, teacher))
        raise InputError("the drafter {} has another tokenizer than the teacher {}".format(*names))


class _Reader:
    """One sequence. A recurrent state cannot be wound back, so guesses are read on a copy of the cache."""

    def __init__(self, runner: Runner, prompt: list[int]) -> None:
        self.base, self.variant = runner
        self.cache = self.base.model.new_cache(self.variant, 1, len(prompt))
        self.commit(prompt)

    def _read(self, tokens: list[int], cache: Cache) -> Iterator[Tensor]:
        ids = torch.tensor([tokens], device=self.base.model.head.device)
        return (hidden[0] for hidden in prefill(self.base.model, self.variant, ids, cache))

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.base.model.logits(hidden)[:, : self.base.tokenizer.size]

    def commit(self, tokens: list[int]) -> None:
        for hidden in self._read(tokens, self.cache):
            self.hidden = hidden[-1:]

    def guesses(self, least_confidence: float) -> Iterator[int]:
        cache, hidden = self.cache.fork(), self.hidden
        while True:
            logits, rate = self._logits(hidden), self.variant.confidence
            if least_confidence and rate is not None and rate(hidden, logits) < least_confidence:
                return
            yield (token := int(logits.argmax()))
            (hidden,) = self._read([token], cache)

    def picks(self, guessed: list[int]) -> list[int]:
        """Its own next token before each guess, and after the last."""
        hidden = torch.cat([self.hidden, *(self._read(guessed, self.cache.fork()) if guessed else ())])
        return self._logits(hidden).argmax(-1).tolist()


@torch.no_grad()
def speculate(
    teacher: Runner,
    drafter: Runner,
    prompt: list[int],
    max_new_tokens: int,
    block: int = BLOCK,
    least_confidence: float = 0.0,
    is_last: Callable[[int], bool] = lambda token: False,
) -> Speculated:
    """Each block gives the accepted tokens and one more. It ends early where the drafter's confidence is low.

    `is_last` is shown each token of the result in turn, and may end it there.
    """
    checking, drafting = _Reader(teacher, prompt), _Reader(drafter, prompt)
    tokens: list[int] = []
    accepted = []
    while len(tokens) < max_new_tokens:
        guessed = list(islice(drafting.guesses(least_confidence), block))
        picks = checking.picks(guessed)
        agreed = next((place for place, guess in enumerate(guessed) if guess != picks[place]), len(guessed))
        accepted.append(agreed)
        for token in picks[: agreed + 1]:
            if token in teacher[0].eos:
                return Speculated(tokens[:max_new_tokens], accepted)
            tokens.append(token)
            if len(tokens) <= max_new_tokens and is_last(token):
                return Speculated(tokens, accepted)
        for reader in (checking, drafting):
            reader.commit(picks[: agreed + 1])
    return Speculated(tokens[:max_new_tokens], accepted)
