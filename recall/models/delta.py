"""A gated delta or KDA layer's scan: its inputs, and the trace that calibration takes its measurements from."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from recall.kernels.cpu.launch import untraced
from recall.kernels.interface import Inputs
from recall.kernels.scan import delta_scan, on_triton
from recall.models.variant import Variant
from recall.state.formats import FP32, StateFormat
from recall.state.packing import PromptEnd, State

DeltaInputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]

_NORM_EPS = 1e-6  # transformers adds it to the squared length of a key or a query


def scan_inputs(
    variant: Variant, index: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> DeltaInputs:
    """Returns the tensors of `delta_scan`, from those that transformers' mixers give their scan in layer `index`.

    They leave it to the scan to normalise the keys and queries, and to scale the queries.
    """
    if variant.has_matrices:  # before the keys are normalised, so that no error of a rotation can lengthen one
        key, query = variant.rotate(index, log_decay, key, query)
        variant = replace(variant, tables=None)
    reference = partial(_in_torch, variant, index)
    tensors = (value, log_decay, beta, key, query)
    table = None if variant.tables is None else variant.tables[index]
    if not on_triton(value):
        return cast(DeltaInputs, reference(*tensors))
    from recall.kernels.delta import triton_inputs  # Triton is optional

    return cast(DeltaInputs, untraced(triton_inputs.scan_inputs)(reference, table, _NORM_EPS, tensors))


def _in_torch(variant: Variant, index: int, *tensors: Tensor) -> Inputs:
    value, log_decay, beta, key, query = tensors
    key = _unit(key)
    query = _unit(query) * key.shape[-1] ** -0.5
    decay, write, erase, query = variant.arrange_delta(index, log_decay.float().exp(), key, query)
    return value.float(), decay, beta.float(), write, erase, query


def _unit(x: Tensor) -> Tensor:
    x = x.float()
    return x * (x.square().sum(-1, keepdim=True) + _NORM_EPS).rsqrt()


class DeltaTrace(NamedTuple):
    """A `Trace`: the arguments of `delta_scan`, and its output.

    The state and its gradient are measured by *probes*: tokens put between the real ones, whose keys and query are
    zero, so that they change nothing. The gradient of a probe's query mixes the rows of the state where it stands,
    and that of its write key mixes the rows of the state's gradient.
    """

    v: Tensor
    decay: Tensor
    beta: Tensor
    write: Tensor
    erase: Tensor
    query: Tensor
    y: Tensor

    @property
    def C(self) -> Tensor:
        return self.query

    def detached(self) -> "DeltaTrace":
        return DeltaTrace(*(x.detach() for x in self))

    def arranged(self, variant: Variant, layer: int) -> "DeltaTrace":
        decay, write, erase, query = variant.arrange_delta(layer, self.decay, self.write, self.query)
        return self._replace(decay=decay, write=write, erase=erase, query=query)

    def rerun(
        self, format: StateFormat, state: State | None = None, prompt_end: PromptEnd = None
    ) -> tuple[Tensor, State]:
        inputs = (self.v, self.decay, self.beta, self.write, self.erase, self.query)
        return delta_scan(*inputs, format, state, prompt_end=prompt_end)

    def by_head(self) -> "DeltaTrace":
        keys = (self.write, self.erase, self.query)
        write, erase, query = (x.repeat_interleave(self.v.shape[2] // x.shape[2], dim=2) for x in keys)
        return self._replace(write=write, erase=erase, query=query)

    def state_rows(self, probe: Tensor, start: State | None = None) -> Tensor:
        """Each probe stands before its token and takes over that token's decay, so it sees what the token reads."""
        idle = self._probes(torch.zeros_like(self.v), probe)
        probes = idle._replace(decay=self.decay)
        tokens = self._replace(decay=idle.decay, y=torch.zeros_like(probe))
        return _gradient("query", probes, tokens, start)[:, 0::2]

    def gradient_rows(self, dy: Tensor, like: Callable[[Tensor], Tensor]) -> Tensor:
        """Each probe stands after its token, where the state is rounded."""
        probes = self._probes(like(self.beta[..., None] * self.v), torch.zeros_like(dy))
        return _gradient("write", self._replace(y=dy), probes)[:, 1::2]

    def _probes(self, v: Tensor, dy: Tensor) -> "DeltaTrace":
        key = torch.zeros_like(self.write)
        return DeltaTrace(v, torch.ones_like(self.decay), torch.ones_like(self.beta), key, key, key, dy)


def _gradient(name: str, first: DeltaTrace, second: DeltaTrace, start: State | None = None) -> Tensor:
    """Scans the tokens of two traces in turn, and returns the gradient [G, 2 T, N] of the input `name`.

    Here the field `y` of a trace holds the gradient to its output.
    """
    both = DeltaTrace(*(torch.stack(pair, dim=2).flatten(1, 2) for pair in zip(first, second, strict=True)))
    leaf = getattr(both, name).requires_grad_()
    return torch.autograd.grad(both.rerun(FP32, start)[0], leaf, both.y)[0][0].transpose(0, 1)
