"""What makes a base a drafter: low-rank changes to its projections, and a head that rates its own picks."""

import torch
from torch import Tensor, nn

from recall.errors import InputError
from recall.kernels import rowwise
from recall.models.shape import Shape
from recall.models.tensors import assign


class Lora(nn.Module):
    """Tensors are FP32, and named `down.{layer}_{projection}` and `up.…`. A fresh one changes no bit."""

    def __init__(self, geometry: Shape, rank: int, seed: int = 0) -> None:
        super().__init__()
        if geometry.wrapped:
            raise InputError("a hybrid or gated-delta model cannot be a drafter; name a pure Mamba-2 as drafter.model=")
        g, generator = geometry, torch.Generator().manual_seed(seed)
        shapes = {"in_proj": (g.inner + g.conv_channels + g.heads, g.d_model), "out_proj": (g.d_model, g.inner)}
        self.down, self.up = nn.ParameterDict(), nn.ParameterDict()
        for layer in range(g.layers):
            for name, (outputs, inputs) in shapes.items():
                self.down[f"{layer}_{name}"] = torch.randn(rank, inputs, generator=generator) / inputs**0.5
                self.up[f"{layer}_{name}"] = torch.zeros(outputs, rank)

    @classmethod
    def frozen(cls, geometry: Shape, tensors: dict[str, Tensor], source: str) -> "Lora":
        lora = cls(geometry, len(tensors.get("down.0_in_proj", [None])))
        assign(lora, tensors, source)
        return lora

    @property
    def rank(self) -> int:
        return len(self.down["0_in_proj"])

    def forward(self, layer: int, projection: str, x: Tensor) -> Tensor:
        down, up = (side[f"{layer}_{projection}"].to(x.dtype) for side in (self.down, self.up))
        return rowwise.linear(rowwise.linear(x, down), up)


class Confidence(nn.Module):
    """The teacher's probability of the drafter's pick, estimated from the drafter's hidden state and its own
    log-probability of that pick. A fresh one returns the drafter's own probability."""

    def __init__(self, geometry: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, geometry.d_model))
        self.own = nn.Parameter(torch.ones(1))
        self.bias = nn.Parameter(torch.zeros(1))

    @classmethod
    def frozen(cls, geometry: Shape, tensors: dict[str, Tensor], source: str) -> "Confidence":
        assign(head := cls(geometry), tensors, source)
        return head

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """[rows, d_model] and [rows, vocabulary] -> [rows]"""
        odds = logits.softmax(-1).amax(-1).logit(1e-6)
        return (rowwise.linear(hidden.float(), self.weight, self.bias)[:, 0] + self.own * odds).sigmoid()
