"""Recall's own product in a hybrid's linear layers, for a step of decoding in FP32 on a CPU, without gradients.

A step has few rows, for which torch's product reads the weights at a third to a half of the memory's speed. Longer
passes keep torch's product, and with it the bits of every stored probe.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from recall.kernels.cpu.lanes import W
from recall.kernels.interface import needs_gradients
from recall.kernels.linear import ordered


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    weight = layer.weight
    is_step = not torch.compiler.is_compiling() and x.ndim == 3 and x.shape[1] == 1 and len(x) > 0
    plain = type(weight) in (nn.Parameter, Tensor) and weight.is_cpu and weight.dtype == torch.float32
    fits = is_step and plain and x.shape[2] == weight.shape[1] and ordered.takes(x)
    if not fits or needs_gradients((x, weight)):
        return F.linear(x, weight, layer.bias)
    # The same memory under another tensor: once NumPy has seen the weight itself, FSDP can no longer free it.
    return ordered.linear(x, from_dlpack(weight.detach()), layer.bias)


@dataclass(frozen=True)
class StepProducts:
    """The layers that have been given it. Like the handle of a hook, it can be removed."""

    layers: list[nn.Linear]

    @classmethod
    def give(cls, model: nn.Module) -> "StepProducts":
        """It leaves alone a layer of another class, and one whose `forward` something else has replaced."""
        linear = [x for x in model.modules() if type(x) is nn.Linear and "forward" not in vars(x)]
        layers = [x for x in linear if x.in_features % W == 0]
        for layer in layers:
            vars(layer)["forward"] = partial(_forward, layer)
        return cls(layers)

    def remove(self) -> None:
        for layer in self.layers:
            if getattr(layer.forward, "func", None) is _forward:
                del vars(layer)["forward"]
