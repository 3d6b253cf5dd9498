"""Running on the packed cache: prefill in pieces, then one token at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from recall.errors import InputError
from recall.models.base import Base
from recall.models.cache import Cache
from recall.models.interface import RecurrentModel
from recall.models.variant import Variant
from recall.provenance.hashing import data_sha256

_PIECE_TOKENS = 2048  # over the batch; this bounds the activations, whatever the prompts' length


def prefill(
    model: RecurrentModel, variant: Variant, ids: Tensor, cache: Cache, mask: Tensor | None = None
) -> Iterator[Tensor]:
    """Advances `cache` over `ids`, yielding the hidden states piece by piece."""
    width = max(_PIECE_TOKENS // len(ids), 1)
    for start in range(0, ids.shape[1], width):
        real = None if mask is None else mask[:, start : start + width]
        yield model(ids[:, start : start + width], variant, cache, real).hidden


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

    def chooser(self, prompts: list[list[int]]) -> Callable[[Tensor], list[int]]:
        if self.temperature == 0:
            return lambda logits: logits.argmax(-1).tolist()
        seeds = [int(data_sha256([self.seed, prompt])[:15], 16) for prompt in prompts]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return lambda logits: [self._draw(*each) for each in zip(logits.cpu(), generators, strict=True)]

    def _draw(self, logits: Tensor, generator: torch.Generator) -> int:
        ranked, tokens = logits.double().sort(descending=True, stable=True)
        chances = (ranked[: self.top_k] / self.temperature).softmax(0)
        chances = chances[chances.cumsum(0) - chances < self.top_p]
        return int(tokens[torch.multinomial(chances, 1, generator=generator)])


def generate(
    base: Base, variant: Variant, prompts: list[list[int]], max_new_tokens: int, sampling: Sampling
) -> list[str]:
    outputs = generate_ids(base, variant, prompts, max_new_tokens, sampling)
    return [base.tokenizer.continuation(*pair) for pair in zip(prompts, outputs, strict=True)]


@torch.no_grad()
def decode(
    base: Base, variant: Variant, prompts: list[list[int]], sampling: Sampling
) -> Iterator[tuple[Tensor, list[int]]]:
    """Without end: the logits [batch, tokenizer's size] for each next token, and the tokens chosen from them."""
    model, longest = base.model, max(map(len, prompts))
    device = model.head.device
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
    padding = torch.tensor([longest - len(prompt) for prompt in prompts], device=device)
    mask = torch.arange(longest, device=device) >= padding[:, None] if padding.any() else None
    cache, choose = model.new_cache(variant, len(prompts), longest - padding), sampling.chooser(prompts)
    while True:
        for hidden in prefill(model, variant, ids, cache, mask):
            last = hidden[:, -1]
        logits = model.logits(last)[:, : base.tokenizer.size]  # the head may have padding rows
        tokens = choose(logits)
        yield logits, tokens
        ids, mask = torch.tensor(tokens, device=device)[:, None], None


def generate_ids(
    base: Base, variant: Variant, prompts: list[list[int]], max_new_tokens: int, sampling: Sampling
) -> list[list[int]]:
    """What follows each prompt of one batch, up to but not including EOS."""
    outputs: list[list[int]] = [[] for _ in prompts]
    running = set(range(len(prompts)))
    for _, tokens in islice(decode(base, variant, prompts, sampling), max_new_tokens):
        running -= {row for row in running if tokens[row] in base.eos}
        if not running:
            break
        for row in running:
            outputs[row].append(tokens[row])
    return outputs


def length_sorted_batches(prompts: list[list[int]], size: int) -> list[list[int]]:
    """Indices of prompts, grouped so that little padding is needed."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    return [order[start : start + size] for start in range(0, len(order), size)]
