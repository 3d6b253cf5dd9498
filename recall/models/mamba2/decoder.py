"""Decoding one token on a CPU, as a list of kernel calls that is made once for a cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from recall.kernels.cpu.launch import Array, Kernel, flat, launching
from recall.kernels.linear.ordered import product_kernel
from recall.kernels.mamba2.cpu_inputs import new_room
from recall.kernels.mamba2.cpu_mixer import add_and_norm, after_scan, before_scan
from recall.kernels.stepper import Stepper
from recall.models.mamba2.cache import LayerCache, Mamba2Cache
from recall.models.mamba2.geometry import Geometry
from recall.models.mamba2.layers import Backbone, Mixer, Norm
from recall.models.variant import Variant

KernelCall = tuple[Kernel, tuple[Any, ...]]


class _LayerCalls(NamedTuple):
    before: list[KernelCall]
    stepper: Stepper
    after: list[KernelCall]


def _call(kernel: Kernel, *arguments: Any) -> KernelCall:
    return kernel, tuple(flat(x.contiguous()) if isinstance(x, Tensor) else x for x in arguments)


def _or_empty(x: Tensor | None) -> Tensor:
    return torch.empty(0) if x is None else x.float()


class Decoder:
    """It copies the cache's tensors once, and then advances those copies in place. All layers share its buffers."""

    def __init__(self, backbone: Backbone, geometry: Geometry, variant: Variant, cache: Mamba2Cache) -> None:
        self.backbone = backbone
        self.geometry = g = geometry
        self.variant = variant
        self.threads = torch.get_num_threads()

        batch = cache.batch_size
        keys = g.groups * g.state_size
        self.residual = torch.empty(batch, g.d_model)
        self.normed = torch.empty(batch, g.d_model)
        self.projected = torch.empty(batch, g.inner + g.conv_channels + g.heads)
        self.scanned: list[Array] = [flat(torch.empty(batch, n)) for n in (g.inner, g.heads, keys, keys, g.inner)]
        self.room = new_room(batch, g.heads)
        self.skip = torch.empty(batch, g.inner)
        self.gated = torch.empty(batch, g.inner)
        self.change = torch.empty(batch, g.d_model)  # what a layer adds to the residual, but for its bias

        self.layers: list[_LayerCalls] = []
        earlier = None
        for block, past in zip(backbone.blocks, cache.layers, strict=True):
            mixer = block.mixer
            history = past.history.clone()
            stepper = Stepper(past.state, g.groups)
            cache.layers[mixer.index] = LayerCache(history, stepper.state)
            before = [self._add_and_norm(earlier, block.norm), *self._before_scan(mixer, history)]
            self.layers.append(_LayerCalls(before, stepper, self._after_scan(mixer)))
            earlier = mixer
        self.layers[-1].after.append(self._add_and_norm(earlier, backbone.norm_f))

    def _product(self, x: Tensor, weight: Tensor, out: Tensor) -> KernelCall:
        return _call(product_kernel(*out.shape), x, weight, out, x.shape[1], self.threads)

    def _add_and_norm(self, earlier: Mixer | None, norm: Norm) -> KernelCall:
        """Adds the output of the `earlier` mixer, if there is one, to the residual."""
        change = _or_empty(None if earlier is None else self.change)
        bias = _or_empty(None if earlier is None else earlier.out_proj.bias)
        return _call(add_and_norm, self.residual, change, bias, norm.weight, self.normed, self.geometry.eps)

    def _before_scan(self, mixer: Mixer, history: Tensor) -> list[KernelCall]:
        g = self.geometry
        taps = mixer.conv1d.weight[:, 0].T
        conv_bias = mixer.conv1d.bias if g.conv_bias else torch.zeros(g.conv_channels)
        tables = self.variant.tables
        basis = _or_empty(tables[mixer.index] if tables is not None and self.variant.has_matrices else None)
        constants = (taps, conv_bias, basis, *mixer.constants(self.variant), self.room)
        bias = _or_empty(mixer.in_proj.bias)
        return [
            self._product(self.normed, mixer.in_proj.weight, self.projected),
            _call(before_scan, self.projected, bias, history, *constants, *self.scanned[:-1], self.skip, mixer.sizes),
        ]

    def _after_scan(self, mixer: Mixer) -> list[KernelCall]:
        g = self.geometry
        y = self.scanned[-1]
        constants = (*self._adapter(mixer.index), mixer.norm.weight)
        return [
            _call(after_scan, y, self.skip, self.projected, self.normed, *constants, self.gated, g.eps, mixer.sizes),
            self._product(self.gated, mixer.out_proj.weight, self.change),
        ]

    def _adapter(self, index: int) -> list[Tensor]:
        adapter = self.variant.adapter
        return [_or_empty(None)] * 4 if adapter is None else adapter.built_in(index).deployed(torch.float32)

    def serves(self, backbone: Backbone, variant: Variant) -> bool:
        return self.backbone is backbone and self.variant is variant and self.threads == torch.get_num_threads()

    def __call__(self, embedded: Tensor) -> tuple[Tensor, list[bool]]:
        """Takes the embeddings of one token for each sequence.

        Returns their last hidden states, and for each layer whether it stayed finite.
        """
        self.residual.copy_(embedded[:, 0])
        finite = []
        with launching() as ready:
            for before, stepper, after in self.layers:
                for kernel, arguments in before:
                    ready(kernel)(*arguments)
                finite.append(stepper.step(*self.scanned))
                for kernel, arguments in after:
                    ready(kernel)(*arguments)
        return self.normed[:, None].clone(), finite
