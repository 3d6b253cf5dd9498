"""The text that `calibration=best` reads, and what each layer's output is worth to the predictions on it.

The worth is a gradient `dy`. If a change of format moves a head's output by `e`, the damage is counted as
|e|^2 |dy|^2 / P: the mean squared change of the objective, had `e` pointed in a random direction. Its true direction
would hide the loss of a whole head, because the norm that follows makes `dy` orthogonal to the output.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from recall.calibration.sensitivity import margins, random_signs
from recall.models.interface import Output, RecurrentModel, Trace
from recall.models.variant import EXACT
from recall.objectives.head import Terms, over_head
from recall.state.packing import State

Kind = Literal["task", "prose", "long"]

PIECE = 512  # tokens of a long text that are held at once
_SCORED_EVERY = 4  # pieces of a long text, counted from its end
_TEMPERATURE = 2  # of a margin: about how far rounding moves one


class Passage(NamedTuple):
    kind: Kind
    tokens: Tensor
    prompt_end: int  # on a task every later token is an answer; 0 on other text
    weight: float


class Piece(NamedTuple):
    """One layer's exact scan of a passage, or of a part of a long one."""

    kind: Kind
    layer: int
    trace: Trace
    dy: Tensor | None  # None where a long text is only read on
    start: State | None  # None at the beginning of a passage
    prompt_end: int


def pieces(model: RecurrentModel, passage: Passage, seed: int, chunk: int, recompute: bool) -> Iterator[Piece]:
    """Yields every layer's scan of a passage. The memory that this takes does not grow with a long text's state."""
    kind, tokens, prompt_end, weight = passage
    tokens, generator = tokens.to(model.head.device), torch.Generator().manual_seed(seed)
    if kind == "long":
        yield from _long_pieces(model, tokens, weight, generator, chunk)
        return
    output = model(tokens[None, :-1], EXACT, recompute=recompute, traced=True)
    terms = _doubtful_margins(tokens[prompt_end:], generator) if prompt_end else _divergence(generator)
    gradients = _gradients(model, output, max(prompt_end - 1, 0), terms, weight, chunk)
    for layer, (trace, dy) in enumerate(zip(output.traces, gradients, strict=True)):
        yield Piece(kind, layer, trace.detached(), dy, None, prompt_end)


def _long_pieces(
    model: RecurrentModel, tokens: Tensor, weight: float, generator: torch.Generator, chunk: int
) -> Iterator[Piece]:
    parts, cache = tokens[None].split(PIECE, dim=1), model.new_cache(EXACT, 1)
    scored = range(len(parts) - 1, -1, -_SCORED_EVERY)
    for index, part in enumerate(parts):
        starts, gradients = cache.states, None
        if index in scored:  # on a fork, so that the cache itself never holds a graph
            forked = model(part, EXACT, cache.fork(), traced=True)
            gradients = _gradients(model, forked, 0, _divergence(generator), weight / len(scored), chunk)
            del forked
        with torch.no_grad():
            traces = model(part, EXACT, cache, traced=True).traces
        for layer, trace in enumerate(traces):
            dy = None if gradients is None else gradients[layer]
            yield Piece("long", layer, trace, dy, starts[layer] if index else None, 0)


def _gradients(
    model: RecurrentModel, output: Output, first: int, terms: Terms, weight: float, chunk: int
) -> list[Tensor]:
    """Returns each layer's `dy`, scaled so that damages sum to the weighted mean over the tokens from `first`."""
    hidden = output.hidden[0, first:]
    total = over_head(hidden, model.head, terms, {"worth": (weight * len(hidden)) ** 0.5}, chunk).total
    return list(torch.autograd.grad(total, [trace.y for trace in output.traces]))


def _doubtful_margins(answer: Tensor, generator: torch.Generator) -> Terms:
    """Each answer token's margin counts by how near it is to zero, where a change flips the answer."""
    signs = random_signs(tuple(answer.shape), generator, answer.device)

    def terms(logits: Tensor, rows: slice) -> dict[str, Tensor]:
        margin = margins(logits, answer[rows])
        doubt = 1 / (margin.detach() / (2 * _TEMPERATURE)).cosh()
        return {"worth": (margin * doubt * signs[rows]).sum()}

    return terms


def _divergence(generator: torch.Generator) -> Terms:
    """A random mix of log-probabilities, whose mean squared change is twice the KL divergence."""

    def terms(logits: Tensor, rows: slice) -> dict[str, Tensor]:
        logs = logits.log_softmax(-1)
        signs = random_signs(logs.shape, generator, logs.device)
        return {"worth": (logs * (logs.detach() / 2).exp() * signs).sum()}

    return terms
