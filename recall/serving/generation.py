"""Running on the packed cache: prefill in passes, then one token at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recall.arguments import number, whole_number
from recall.errors import InputError, NumericalError
from recall.models.base import Base
from recall.models.cache import Cache
from recall.models.interface import RecurrentModel
from recall.models.overflow import SequenceOverflowError, with_nan
from recall.models.variant import Variant
from recall.provenance.hashing import data_sha256
from recall.serving.batching import batches_freely, pass_tokens, similar_lengths
from recall.serving.overflows import NOT_FINITE
from recall.serving.passes import fitting_groups, passes

_COLDEST = 1e-30  # a temperature below it would overflow the logits, and choose no differently

Chooser = Callable[[Tensor], int]  # picks a token from one sequence's logits


def prefill(
    model: RecurrentModel, variant: Variant, ids: Tensor, cache: Cache, mask: Tensor | None = None
) -> Iterator[Tensor]:
    """Advances `cache` over `ids`, yielding the hidden states pass by pass. Any overflow is an error."""
    for tokens, real in passes(variant, ids, cache, mask):
        yield model(tokens, variant, cache, real).hidden


@dataclass
class Reader:
    """Reads as `prefill` does, except that a sequence which overflows gets NaN, and the others go on."""

    model: RecurrentModel
    variant: Variant
    cause: str = NOT_FINITE  # why a sequence's logits are not finite, for the message that names it

    def read(self, ids: Tensor, cache: Cache, mask: Tensor | None = None, ends: bool = False) -> Iterator[Tensor]:
        """With `ends`, only the last token of each pass is sure to be among its hidden states."""
        failed: list[int] = []
        run = partial(self.model.ending, 1) if ends else self.model
        for tokens, real in passes(self.variant, ids, cache, mask):
            try:
                hidden = run(tokens, self.variant, cache, real).hidden
            except SequenceOverflowError as overflow:
                self.cause = str(overflow)
                failed = sorted({*failed, *overflow.rows})
                hidden = overflow.hidden
            yield with_nan(hidden, failed) if failed else hidden


def failed_rows(logits: Tensor) -> list[int]:
    """Returns the sequences of [batch, ..., vocabulary] that have a position at which no token can be chosen."""
    usable = logits.amax(-1).isfinite().reshape(len(logits), -1).all(1)
    return [row for row, fine in enumerate(usable.tolist()) if not fine]


def likeliest_first(logits: Tensor) -> Tensor:
    """Returns the order of a stable, descending sort of FP32 `logits`.

    Each is packed with its token into one integer, because NumPy sorts those many times faster.
    """
    bits = (0 - logits.numpy()).view(np.int32)  # 0 - x has only one zero
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return torch.from_numpy(np.sort((ordered.astype(np.int64) << 32) | np.arange(len(bits))) & 0xFFFFFFFF)


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. Otherwise each prompt has its own generator, so batching changes nothing."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < float("inf") and 0 < self.top_p <= 1):
            raise InputError("temperature must be at least 0, and top_p above 0 and at most 1")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k must be at least 1, not {self.top_k}")
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise InputError("top_k and top_p need a temperature above 0")

    @classmethod
    def given(cls, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> "Sampling":
        """Takes a caller's arguments, of which the first three may be None for their defaults."""
        return cls(
            0.0 if temperature is None else number("temperature", temperature),
            None if top_k is None else whole_number("top_k", top_k),
            1.0 if top_p is None else number("top_p", top_p),
            whole_number("seed", seed),
        )

    def choosers(self, keys: list[list[int]]) -> list[Chooser]:
        """Returns what picks the tokens of each sequence. A key is the prompt, or something that stands for it."""
        if self.temperature == 0:
            return [lambda logits: int(logits.numpy().argmax())] * len(keys)
        seeds = [int(data_sha256([self.seed, key])[:15], 16) for key in keys]
        return [partial(self._draw, generator=torch.Generator().manual_seed(seed)) for seed in seeds]

    def _draw(self, logits: Tensor, generator: torch.Generator) -> int:
        tokens = likeliest_first(logits)[: self.top_k]
        chances = (logits[tokens].double() / max(self.temperature, _COLDEST)).softmax(0)
        chances = chances[chances.cumsum(0) - chances < self.top_p]
        return int(tokens[torch.multinomial(chances, 1, generator=generator)])


class Step(NamedTuple):
    """One token for each sequence that is still running."""

    logits: Tensor  # [rows of the cache, tokenizer's size]; finished sequences have rows unless the batch shrinks
    tokens: dict[int, int]  # by the number of the sequence


class Batch:
    """Sequences that have read their prompts, and are decoded together. Each has the number of its prompt."""

    def __init__(
        self, base: Base, variant: Variant, prompts: list[list[int]], prefix: Cache | None = None, apart: bool = True
    ) -> None:
        """`prefix` holds what each sequence has read before its prompt, and is not changed.

        With `apart`, prompts of very different lengths are read in separate passes, and their caches are joined.
        """
        self.base = base
        self.reader = Reader(base.model, variant)
        self.running = set(range(len(prompts)))
        self.failed: list[int] = []  # those that left the finite range
        groups = self._groups(prompts, prefix is not None, apart)
        parts = [self._begin([prompts[row] for row in rows], prefix and prefix.select(rows)) for rows in groups]
        first, *later = (cache for cache, _ in parts)
        self.cache: Cache = first.joined(later) if later else first
        self.hidden = torch.cat([hidden for _, hidden in parts])
        del parts, first, later  # or the caches would be held three times as they are put in order
        self._present = [row for rows in groups for row in rows]  # the sequence in each row of the cache
        self._keep(sorted(self._present))

    def _groups(self, prompts: list[list[int]], continued: bool, apart: bool) -> list[list[int]]:
        """Returns the prompts that are read in one pass. After a prefix, padding would decay the state."""
        lengths = list(map(len, prompts))
        groups = [list(range(len(prompts)))]
        if continued or apart:
            groups = similar_lengths(lengths, 0 if continued else pass_tokens(self.base.model))
        if self.reader.variant.format.exact_prompt:
            groups = [part for group in groups for part in fitting_groups(group, lengths, self.reader.variant)]
        return groups if len(groups) > 1 else [list(range(len(prompts)))]

    def _read(self, ids: list[list[int]], cache: Cache, mask: Tensor | None = None) -> Tensor:
        """Advances `cache`, and returns the hidden states of the last tokens."""
        for hidden in self.reader.read(torch.tensor(ids, device=self.base.model.head.device), cache, mask, ends=True):
            last = hidden[:, -1]
        return last

    def _begin(self, prompts: list[list[int]], prefix: Cache | None) -> tuple[Cache, Tensor]:
        longest = max(map(len, prompts))
        if prefix is not None:
            cache = prefix.ending_prompts(longest)
            return cache, self._read(prompts, cache)
        device = self.base.model.head.device
        padding = torch.tensor([longest - len(prompt) for prompt in prompts], device=device)
        mask = torch.arange(longest, device=device) >= padding[:, None] if padding.any() else None
        cache = self.base.model.new_cache(self.reader.variant, len(prompts), longest - padding)
        return cache, self._read([[0] * (longest - len(prompt)) + prompt for prompt in prompts], cache, mask)

    def _keep(self, sequences: list[int]) -> None:
        """Leaves only these in the cache, in this order. The others then cost neither work nor memory."""
        if sequences == self._present:
            return
        rows = [self._present.index(sequence) for sequence in sequences]
        self.cache = self.cache.select(rows)
        self.hidden = self.hidden[rows]
        self._present = sequences

    def logits(self) -> Tensor:
        """Returns [batch, tokenizer's size] for the next tokens. The head may have rows of padding beyond."""
        return self.base.model.logits(self.hidden[:, None])[:, 0, : self.base.tokenizer.size]

    def advance(self, tokens: list[int]) -> None:
        self.hidden = self._read([[token] for token in tokens], self.cache)

    def finish(self, sequence: int) -> None:
        self.running.discard(sequence)

    def require_none_failed(self) -> None:
        if self.failed:
            raise NumericalError(self.reader.cause)

    def steps(self, choosers: list[Chooser], shrink: bool = True) -> Iterator[Step]:
        """The decode loop. It runs until every sequence has failed, or the caller has called `finish` for it.

        A step is computed when it is asked for. With `shrink`, a finished sequence leaves the batch. Without, it is
        decoded on unseen, for a model whose bits depend on the size of the batch.
        """
        while True:
            logits = self.logits()
            on_host = logits.cpu()
            broken = {self._present[row] for row in failed_rows(on_host)}
            self.failed += sorted(broken & self.running)
            self.running -= broken
            tokens = {
                sequence: choosers[sequence](row)
                for sequence, row in zip(self._present, on_host, strict=True)
                if sequence not in broken
            }
            yield Step(logits, {sequence: tokens[sequence] for sequence in sorted(self.running)})
            if not self.running:
                return
            self._keep(sorted(self.running if shrink else tokens))
            self.advance([tokens[sequence] for sequence in self._present])


@torch.no_grad()
def decode(
    base: Base, variant: Variant, prompts: list[list[int]], sampling: Sampling
) -> Iterator[tuple[Tensor, list[int]]]:
    """Yields, without end, the logits [batch, tokenizer's size] of each next token and the tokens chosen from them.

    Any overflow is an error.
    """
    batch = Batch(base, variant, prompts, apart=batches_freely(base.model))
    for step in batch.steps(sampling.choosers(prompts)):
        batch.require_none_failed()
        yield step.logits, list(step.tokens.values())


def new_tokens(
    batch: Batch, choosers: list[Chooser], limits: Sequence[int], shrink: bool = True
) -> Iterator[tuple[int, int]]:
    """Yields a sequence's number and its next token, until each has met EOS or its limit, or is finished otherwise."""
    for sequence, limit in enumerate(limits):
        if not limit:
            batch.finish(sequence)
    for count, step in enumerate(batch.steps(choosers, shrink), 1):
        for sequence, token in step.tokens.items():
            if token in batch.base.eos or count == limits[sequence]:
                batch.finish(sequence)
            if token not in batch.base.eos:
                yield sequence, token


@torch.no_grad()
def _generated(
    base: Base, variant: Variant, prompts: list[list[int]], max_new_tokens: int | Sequence[int], sampling: Sampling
) -> tuple[Batch, list[list[int]]]:
    """Runs store these tokens, so prompts are read apart, and leave when finished, only where that changes no bit."""
    limits = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
    free = batches_freely(base.model)
    batch = Batch(base, variant, prompts, apart=free)
    outputs: list[list[int]] = [[] for _ in prompts]
    for sequence, token in new_tokens(batch, sampling.choosers(prompts), limits, shrink=free):
        outputs[sequence].append(token)
    return batch, outputs


def generate_ids(
    base: Base, variant: Variant, prompts: list[list[int]], max_new_tokens: int | Sequence[int], sampling: Sampling
) -> list[list[int]]:
    """Returns what follows each prompt of one batch, up to but not including EOS. Any overflow is an error.

    The limit may be each prompt's own.
    """
    batch, outputs = _generated(base, variant, prompts, max_new_tokens, sampling)
    batch.require_none_failed()
    return outputs


def generate_ids_or_none(
    base: Base, variant: Variant, prompts: list[list[int]], max_new_tokens: int | Sequence[int], sampling: Sampling
) -> list[list[int] | None]:
    """Is `generate_ids`, except that a sequence which overflows gives None, and the others are not touched."""
    batch, outputs = _generated(base, variant, prompts, max_new_tokens, sampling)
    return [None if sequence in batch.failed else ids for sequence, ids in enumerate(outputs)]
