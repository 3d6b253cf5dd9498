"""What a scan on a pool is given, and what a back end provides.

A pool is FP32 [pages, words] with any stride between its pages. `Layer.parts` says what the bytes of a page are.
Page 0 is the engine's padding, and never holds a state.
"""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from recall.kernels import scan
from recall.state.formats import StateFormat
from recall.state.noise import Noise, draw
from recall.state.packing import State
from recall.state.rows import part_spans
from recall.state.tables import Rule

NORM_EPS = 1e-6  # the delta rule adds it to the squared length of a key or a query
_ALIGNMENT = 16  # bytes


class Gating(NamedTuple):
    """The constants with which a family makes its decays and its writing strengths."""

    step_limits: tuple[float, float] = (0.0, float("inf"))  # of Mamba-2's dt
    largest_beta: float = 1.0
    lowest_log_decay: float | None = None  # with it, KDA's gate is a sigmoid and not a softplus


class Weights(NamedTuple):
    """The parameters that a recurrence reads."""

    rates: Tensor  # [H]: Mamba-2's A, or the delta rule's A_log
    bias: Tensor  # of the gates
    skip: Tensor | None = None  # [H]: Mamba-2's D


class Tokens(NamedTuple):
    """A batch's tokens, end to end, as the convolution and the projections leave them. Rows may have any stride."""

    values: Tensor  # [T, H * P]
    keys: Tensor  # [T, G * N]: B under Mamba-2
    queries: Tensor  # [T, G * N]: C under Mamba-2
    gates: Tensor  # [T, H], or [T, H * N] under KDA
    betas: Tensor | None  # [T, H], before the sigmoid; Mamba-2 has none
    positions: Tensor  # [T]: of each token in its own sequence

    def at(self, indices: Tensor) -> "Tokens":
        return Tokens._make(None if x is None else x[indices] for x in self)


class Sequences(NamedTuple):
    """Which tokens each of a batch's sequences runs, and on which pages. The tensors are contiguous, and INT32.

    A sequence that starts at position 0 starts from nothing, whatever its source holds. One with no tokens is
    skipped, and its pages must be 0.
    """

    starts: Tensor  # [n]: its first token
    counts: Tensor  # [n]
    sources: Tensor  # [n]: the page with its state so far
    kept: Tensor  # [n]: after how many of its last tokens the state is stored; more than 1 while drafts are verified
    pages: Tensor  # [n, most kept]: for those states in turn. Columns that are not needed repeat the first
    one_step: bool  # whether each has one token, past position 0, and stores its state in its source


@dataclass(frozen=True)
class Layer:
    """One recurrent layer, or the heads of it that one device has."""

    rule: Rule
    format: StateFormat  # without an exact prompt, which is the caller's business
    H: int
    P: int
    N: int
    G: int
    order: Tensor  # INT32 [G, N]: which of the model's coordinates stands in each place of the tiers
    scales: Tensor  # FP32 [G, N]: of each place, under the delta rule
    matrices: Tensor | None  # FP32 [2 or 1, G, N, N]: a basis, for the keys and the queries, in place of an order
    gating: Gating
    first_head: int = 0  # among the heads of all devices

    @cached_property
    def blank(self) -> State:
        """One sequence's state, without content. A page holds no clock, since the engine knows every position."""
        return State.zeros(self.format, (1, self.H, self.P, self.N), "meta", None, self.G, self.rule)

    @cached_property
    def spans(self) -> dict[str, slice]:
        return part_spans(self.blank)

    @property
    def page_bytes(self) -> int:
        used = max(span.stop for span in self.spans.values())
        return max(-(-used // _ALIGNMENT), 1) * _ALIGNMENT

    def parts(self, pool: Tensor) -> dict[str, Tensor]:
        """Returns a view [pages, numbers] of each tensor of a `State`, in the order of `State.tensors`.

        A window's tokens stand in the order of their arrival, from the first slot on. Unlike in a `State` they never
        move, so that a step can add one while other programs of its launch still read the earlier ones.
        """
        views = {}
        for name, like in self.blank.named().items():
            span = self.spans[name]
            first = span.start // like.itemsize
            views[name] = pool.view(like.dtype)[:, first : first + like.numel()]
        return views

    @cached_property
    def columns(self) -> tuple[Tensor, ...]:
        """The matrices, if any, each transposed."""
        return () if self.matrices is None else tuple(x.mT.contiguous() for x in self.matrices)

    def in_basis(self, tokens: Tokens) -> Tokens:
        """Multiplies the keys and queries by the matrices, if any."""
        if self.matrices is None:
            return tokens
        both = torch.stack([tokens.keys, tokens.queries]).unflatten(2, (self.G, self.N))
        keys, queries = torch.einsum("ktgn,kgmn->ktgm", both.float(), self.matrices).flatten(2).contiguous()
        return tokens._replace(keys=keys, queries=queries)

    def noise(self, positions: Tensor) -> Noise | None:
        """Returns what rounding adds after the tokens at `positions`, each as a sequence of one token."""
        if not self.format.noisy:
            return None
        drawn = draw(self.format, positions, 1, self.first_head + self.H, self.P)
        return drawn._replace(heads=drawn.heads[:, :, self.first_head :])


class Backend(Protocol):
    """A state that leaves the finite range raises nothing. Its sequence's output is NaN, and so is its page."""

    def scan(
        self, layer: Layer, weights: Weights, tokens: Tokens, sequences: Sequences, pool: Tensor, y: Tensor
    ) -> None:
        """Runs the tokens with the state rounded after each, and fills their rows of `y` [T, H * P]."""

    def unpack(self, layer: Layer, pool: Tensor, pages: Tensor, positions: Tensor) -> Tensor:
        """Returns FP32 [n, H, P, N] before the tokens at `positions`, with `order` and `scales` undone."""

    def pack(self, layer: Layer, pool: Tensor, pages: Tensor, positions: Tensor, dense: Tensor) -> Tensor:
        """Rounds and stores the states after the tokens at `positions`, given as `unpack` returns them.

        Returns [n, H * P] to be added to the output of those tokens: zeros, or NaN where a state overflowed.
        """


def backend_for(device: torch.device) -> Backend:
    name = "triton" if scan.device_backend(device) == "triton" else "reference"
    return cast("Backend", import_module(f"recall.kernels.pool.{name}"))
