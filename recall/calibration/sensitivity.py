"""What the state's coordinates and bytes are worth to a model's predictions: the measurements of calibration.

A sum of the state's rows with random signs has their second moment as its expected square, and a trace gives such
sums without any state being formed. The same holds for the rows of the loss's gradient to the state.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from recall.calibration.allotment import candidates
from recall.errors import NumericalError
from recall.models.interface import RecurrentModel, Trace
from recall.models.variant import Variant
from recall.objectives.head import Terms, over_head
from recall.state.formats import S16, StateFormat, Tiers


class Sample(NamedTuple):
    tokens: Tensor
    prompt_end: int  # every later token is a target; 0 for prose
    weight: float


class Reading(NamedTuple):
    """One layer on one sample, under `s16`."""

    layer: int
    trace: Trace
    dy: Tensor  # scaled so that its squares sum to the weighted mean over the targets
    prompt_end: int


def readings(model: RecurrentModel, sample: Sample, seed: int, chunk: int, recompute: bool) -> Iterator[Reading]:
    """Yields each layer's trace, with the gradient of the targets' margins over all other tokens.

    The gradient of the loss would all but ignore the answers that the model is sure of, which are the ones to keep.
    """
    generator = torch.Generator().manual_seed(seed)
    tokens, first = sample.tokens.to(model.head.device), max(sample.prompt_end, 1)
    output, count = model(tokens[None, :-1], Variant(S16), recompute=recompute, traced=True), len(tokens) - first
    terms = signed_margins(tokens[first:], random_signs((count,), generator, tokens.device))
    hidden = output.hidden[0, first - 1 :]
    total = over_head(hidden, model.head, terms, {"margin": count}, chunk).total
    gradients = torch.autograd.grad(total, [trace.y for trace in output.traces])
    for layer, (trace, dy) in enumerate(zip(output.traces, gradients, strict=True)):
        yield Reading(layer, trace.detached(), dy * (sample.weight / count) ** 0.5, sample.prompt_end)


def random_signs(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Tensor:
    return (2.0 * torch.randint(2, shape, generator=generator) - 1).to(device)


def _by_layer(parts: Iterable[tuple[int, Tensor]]) -> Tensor:
    totals: dict[int, Tensor] = {}
    for layer, part in parts:
        totals[layer] = totals.get(layer, 0) + part.cpu()
    return torch.stack(list(totals.values()))


def readout_energies(found: Iterable[Reading]) -> Tensor:
    """[layers, G, N]: the summed square of `carry * C`. Each sample counts by its weight in the gradient."""
    generator = torch.Generator().manual_seed(1)

    def energy(trace: Trace, dy: Tensor) -> Tensor:
        probe = random_signs(dy.shape, generator, dy.device) * dy.square().mean().sqrt()
        return (trace.state_rows(probe) * trace.C[0].transpose(0, 1)).square().sum(1)

    return _by_layer((layer, energy(trace, dy)) for layer, trace, dy, _ in found)


def gramians(found: Iterable[Reading]) -> Tensor:
    """[layers, 2, G, N, N]: the second moments of the state's rows, and of the gradient to them.

    A head's state counts by how much its output matters, and its gradient by how much it writes.
    """
    generator = torch.Generator().manual_seed(1)

    def like(x: Tensor) -> Tensor:
        return random_signs(x.shape, generator, x.device) * x.square().mean((1, 3), keepdim=True).sqrt()

    def moments(trace: Trace, dy: Tensor) -> Tensor:
        rows = torch.stack([trace.state_rows(like(dy)), trace.gradient_rows(dy, like)])
        return rows.mT @ rows

    return _by_layer((layer, moments(trace, dy)) for layer, trace, dy, _ in found)


def damages(found: Iterable[Reading], variant: Variant) -> list[dict[Tiers, float]]:
    """For each layer and candidate tier sizes, the mean squared change of the margins, to first order.

    Each candidate is really run: INT4 loses most by swallowing writes below half a step, which no noise model shows.
    Heads are squared apart. Together they would hide a layer that loses everything, because the norm that
    follows makes the gradient orthogonal to the output. A candidate under which the state overflows, as the delta
    rule's can in INT4, does infinite damage.
    """
    options = candidates(variant.format)

    def damage(trace: Trace, format: StateFormat, dy: Tensor, prompt_end: int) -> Tensor:
        try:
            y = trace.rerun(format, prompt_end=prompt_end)[0]
        except NumericalError:
            return dy.new_full((), torch.inf, dtype=torch.float64)
        return ((y - trace.y) * dy).sum(-1).double().square().sum()

    def each(layer: int, trace: Trace, dy: Tensor, prompt_end: int) -> Tensor:
        arranged = trace.arranged(variant, layer)
        formats = (variant.format.in_layer(layer, sizes) for sizes in options)
        return torch.stack([damage(arranged, format, dy, prompt_end) for format in formats])

    return [dict(zip(options, row, strict=True)) for row in _by_layer((x.layer, each(*x)) for x in found).tolist()]


def margins(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns each target's log-odds against all other tokens."""
    return logits.gather(1, targets[:, None])[:, 0] - logits.scatter(1, targets[:, None], -torch.inf).logsumexp(1)


def signed_margins(targets: Tensor, signs: Tensor) -> Terms:
    """Random signs keep the gradients of the targets' margins apart."""

    def terms(logits: Tensor, rows: slice) -> dict[str, Tensor]:
        return {"margin": (margins(logits, targets[rows]) * signs[rows]).sum()}

    return terms
