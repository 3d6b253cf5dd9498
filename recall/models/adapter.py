"""The Resurface adapter: per layer, a gated mix across heads of what the state read out. Or a plug-in."""

from typing import cast

import torch
from torch import Tensor, nn

from recall.errors import InputError
from recall.files.tensors import assign
from recall.kernels.linear import rowwise
from recall.models.plugin_adapter import PluginLayer
from recall.models.sizes import LayerSizes
from recall.register.table import find

RESURFACE = "resurface"  # the kind that is built in


class AdapterLayer(nn.Module):
    def __init__(self, geometry: LayerSizes, router_bias: float) -> None:
        super().__init__()
        self.V_read = nn.Parameter(torch.zeros(geometry.heads, geometry.heads))
        self.g_read = nn.Parameter(torch.ones(geometry.heads))
        self.router_w = nn.Parameter(torch.zeros(geometry.d_model))
        self.router_b = nn.Parameter(torch.tensor(float(router_bias)))

    def deployed(self, dtype: torch.dtype) -> list[Tensor]:
        """Returns the four tensors. Masters pass through FP16, so that what trains is exactly what the export holds."""
        return [master.half().to(dtype) for master in (self.V_read, self.g_read, self.router_w, self.router_b)]

    def forward(self, y: Tensor, v: Tensor, ops: rowwise.Operations = rowwise) -> tuple[Tensor, Tensor]:
        """y is [batch, T, H, P] and v the mixer's input. Returns the new y, and gate logits [batch, T].

        y may be of the last tokens alone.
        """
        V, g, w, b = self.deployed(y.dtype)
        logit = ops.linear(v, w[None], b).float()
        return ops.adapted(y, V, g, logit if y.shape[1] == v.shape[1] else logit[:, -y.shape[1] :]), logit[..., 0]


def _new_layers(geometry: LayerSizes, router_bias: float, kind: str, seed: int) -> list[nn.Module]:
    if kind == RESURFACE:
        return [AdapterLayer(geometry, router_bias) for _ in range(geometry.layers)]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # a user's code may need numbers, which meta lacks
        torch.default_generator.manual_seed(seed)
        return [PluginLayer(find("adapter", kind), geometry) for _ in range(geometry.layers)]


class Adapter(nn.Module):
    """Tensors are named `layer{i}.V_read` and so on, and a plug-in's `layer{i}.module.NAME`."""

    def __init__(self, geometry: LayerSizes, router_bias: float, kind: str = RESURFACE, seed: int = 0) -> None:
        """`router_bias` starts the built-in kind, and `seed` draws any random weights that a plug-in starts with."""
        super().__init__()
        self.kind = kind
        for index, layer in enumerate(_new_layers(geometry, router_bias, kind, seed)):
            self.add_module(f"layer{index}", layer)

    def layer(self, index: int) -> AdapterLayer | PluginLayer:
        return cast("AdapterLayer | PluginLayer", self.get_submodule(f"layer{index}"))

    def built_in(self, index: int) -> AdapterLayer:
        """Is `layer` for code that computes the adapter by itself."""
        layer = self.layer(index)
        assert isinstance(layer, AdapterLayer)
        return layer

    @classmethod
    def frozen(cls, geometry: LayerSizes, tensors: dict[str, Tensor], source: str, kind: str = RESURFACE) -> "Adapter":
        """An adapter for deployment, over the FP16 `tensors` read from `source`."""
        with torch.device("meta"):
            adapter = cls(geometry, 0.0, kind)
        assign(adapter, tensors, source)
        for name, tensor in tensors.items():
            if tensor.dtype != torch.float16 or not tensor.isfinite().all():
                raise InputError(f"{source}: {name} must hold finite FP16 values")
        return adapter

    def exported(self) -> dict[str, Tensor]:
        return {name: master.to("cpu", torch.float16) for name, master in self.state_dict().items()}
