"""Mamba-2. Training and deployment share this one forward pass; only the cache differs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from recall.errors import NumericalError
from recall.files.weight_files import write_weights
from recall.kernels.linear import ordered
from recall.kernels.scan import on_triton, require_finite
from recall.kernels.stepper import can_step
from recall.models.adapter import RESURFACE
from recall.models.cache import Cache
from recall.models.head import Head
from recall.models.interface import Output, RecurrentModel, Trace
from recall.models.mamba2.cache import LayerCache, Mamba2Cache
from recall.models.mamba2.decoder import Decoder
from recall.models.mamba2.geometry import Geometry
from recall.models.mamba2.layers import Backbone
from recall.models.mamba2.loaders import huggingface
from recall.models.overflow import SequenceOverflowError, overflowed_rows
from recall.models.placement.tensors import module_tensors
from recall.models.variant import Variant
from recall.state.packing import PromptEnd, new_clock
from recall.text.tokenizer import Tokenizer


def _require_finite_sequences(
    finite: Sequence[bool | Tensor], variant: Variant, hidden: Tensor, cache: Mamba2Cache | None
) -> None:
    """Raises if a layer overflowed, once the sequences at fault are marked in `cache`."""
    try:
        require_finite(finite, variant.format)
    except NumericalError as error:
        if cache is None:
            raise
        rows = overflowed_rows(hidden, cache.states) or list(range(len(hidden)))
        cache.spoil(rows)
        raise SequenceOverflowError(str(error), rows, hidden) from None


def _steps_by_triton(cache: Mamba2Cache) -> bool:
    first = cache.layers[0]
    compiled = on_triton(first.history) and not first.state.format.by_plugin
    return compiled and not torch.is_grad_enabled() and not first.state.in_prompt


class Mamba2(RecurrentModel):
    geometry: Geometry
    hands_weights_to_numpy = True  # on a CPU, which matters to FSDP

    def __init__(self, geometry: Geometry, head_bias: bool = False, own_sums: bool = False) -> None:
        super().__init__()
        self.geometry = geometry
        self.own_sums = own_sums and geometry.fills_lanes
        self.head_bias = nn.Parameter(torch.zeros(geometry.vocabulary)) if head_bias else None
        self.backbone = Backbone(geometry, self.own_sums)
        self.lm_head = None if geometry.tied else nn.Linear(geometry.d_model, geometry.vocabulary, bias=False)

    @property
    def head(self) -> Head:
        return Head((self.lm_head or self.backbone.embeddings).weight, self.head_bias, own_sums=self.own_sums)

    @staticmethod
    def in_compute_type(name: str) -> bool:
        """Returns whether a parameter has the compute type, as projections, embeddings and the head do."""
        return "_proj." in name or name in ("backbone.embeddings.weight", "lm_head.weight")

    def text_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each is given in the type that it is computed with, however it is stored."""
        decoder = module_tensors(self.backbone.named_modules(prefix="decoder"))
        for name, tensor in chain(decoder, [("head.weight", self.head.weight)]):
            yield name, tensor.float() if self.own_sums else tensor
        if self.head_bias is not None:
            yield "head.bias", self.head_bias

    def new_cache(self, variant: Variant, batch_size: int, prompt_end: PromptEnd = 0) -> Mamba2Cache:
        return Mamba2Cache.zeros(self.geometry, variant, batch_size, self.head.device, prompt_end)

    def forward(
        self,
        ids: Tensor,
        variant: Variant,
        cache: Cache | None = None,
        mask: Tensor | None = None,
        recompute: bool = False,
        prompt_end: PromptEnd = 0,
        traced: bool = False,
        last: int | None = None,
    ) -> Output:
        """The cache is advanced layer by layer, so it is never held twice. `last` is for `ending`."""
        assert cache is None or isinstance(cache, Mamba2Cache)
        recompute = recompute or self.must_recompute
        residual = self.backbone.embeddings(ids)
        if self.geometry.residual_in_fp32 or self.own_sums:
            residual = residual.float()
        in_place = False
        if cache is not None:
            if mask is None and not traced and self._decodes(residual, variant, cache):
                return Output(self._decode(residual, variant, cache), [], [])
            in_place = mask is None and ids.shape[1] == 1 and _steps_by_triton(cache)
            if in_place:
                cache.unshare()
                cache.torn = True
            else:
                cache.shared_layers()
        if traced and torch.is_grad_enabled():
            residual.requires_grad_()
        clock = None if cache else new_clock(variant.format, len(ids), ids.device, prompt_end)
        gate_logits = []
        traces = list[Trace]()
        finite = list[bool | Tensor]()
        for index, block in enumerate(self.backbone.layers):
            if cache is None:
                past = LayerCache.zeros(self.geometry, variant, index, len(ids), ids.device, clock)
            else:
                past = replace(cache.layers[index], in_place=in_place)
            shortens = last is not None and index == self.geometry.layers - 1 and all(finite)
            inputs = (residual, variant, past, mask, last if shortens else None)
            mixed = checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)
            residual = mixed.out
            if cache is not None:
                cache.layers[index] = mixed.present
                cache.torn = True
            finite.append(mixed.finite)
            if mixed.gate_logits is not None:
                gate_logits.append(mixed.gate_logits)
            if traced:
                traces.append(mixed.trace)
            del mixed
        if cache is not None:
            cache.torn = False
        hidden = self.backbone.norm_f(residual).to(self.head.dtype)
        _require_finite_sequences(finite, variant, hidden, cache)
        return Output(hidden, gate_logits, traces)

    def ending(self, count: int, ids: Tensor, variant: Variant, *args: Any, **kwargs: Any) -> Output:
        """In Recall's own sums, the last layer reads out those tokens alone, which changes none of their bits."""
        shortens = self._has_own_kernels(self.backbone.norm_f.weight, variant)
        return super().ending(count, ids, variant, *args, **kwargs, last=count if shortens else None)

    def _has_own_kernels(self, x: Tensor, variant: Variant) -> bool:
        """Returns whether activations like `x` meet nothing but Recall's own kernels."""
        plain = variant.lora is None and (variant.adapter is None or variant.adapter.kind == RESURFACE)
        return self.own_sums and ordered.takes(x) and plain

    def _decodes(self, embedded: Tensor, variant: Variant, cache: Mamba2Cache) -> bool:
        """Returns whether a `Decoder` can make this pass. It gives the same bits, with less work in Python."""
        fused = self._has_own_kernels(embedded, variant) and can_step(cache.layers[0].state)
        return fused and self.placement is None and embedded.shape[1] == 1 and not torch.is_grad_enabled()

    def _decode(self, embedded: Tensor, variant: Variant, cache: Mamba2Cache) -> Tensor:
        if cache.decoder is None or not cache.decoder.serves(self.backbone, variant):
            cache.decoder = Decoder(self.backbone, self.geometry, variant, cache)
        cache.torn = True
        hidden, finite = cache.decoder(embedded)
        cache.torn = False
        _require_finite_sequences(finite, variant, hidden, cache)
        return hidden

    def save(self, folder: Path, tokenizer: Tokenizer, eos: int | None = None) -> None:
        write_weights(folder, self, tokenizer)
        huggingface.write_configs(folder, self.geometry, self.head_bias is not None, tokenizer, eos)
