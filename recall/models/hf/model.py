"""A transformers model behind Recall's model interface, so that every job runs on the path that `wrap` deploys."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from recall.models.cache import Cache
from recall.models.head import Head
from recall.models.hf.cache import HybridCache
from recall.models.hf.families import find_parts, quietly, transformers
from recall.models.hf.hooks import attach
from recall.models.hf.passes import PASS, Pass
from recall.models.hf.recomputing import maybe_recomputed
from recall.models.hf.selfcheck import check_against_stock
from recall.models.hf.shape import HybridShape, shape_of
from recall.models.hf.step_products import StepProducts
from recall.models.hf.stock import StockModel
from recall.models.hf.weights import text_tensors
from recall.models.interface import Output
from recall.models.overflow import SequenceOverflowError
from recall.models.variant import Variant
from recall.state.packing import PromptEnd, new_clock


class Hybrid(StockModel):
    """A model with recurrent layers of a family that Recall packs. Each forward pass brings its own variant."""

    geometry: HybridShape

    def __init__(self, stock: Any, companions: Mapping[str, bytes] = MappingProxyType({})) -> None:
        super().__init__(stock, companions)
        self.parts = find_parts(stock)
        self.geometry = shape_of(self.parts, stock.get_output_embeddings())
        check_against_stock(self.parts)
        attach(self.parts)
        StepProducts.give(stock)
        for place, layer in enumerate(self.parts.decoder.layers):
            layer.forward = partial(maybe_recomputed, layer.forward, place)

    @property
    def _logit_factors(self) -> tuple[float, float]:
        """What Falcon-H1 multiplies its logits by, and what Granite divides them by."""
        decoder = self.parts.decoder
        return getattr(decoder, "lm_head_multiplier", 1.0), getattr(decoder.config, "logits_scaling", 1.0)

    @property
    def head(self) -> Head:
        linear = self.stock.get_output_embeddings()
        multiplier, divisor = self._logit_factors
        return Head(linear.weight, linear.bias, multiplier / divisor)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns FP32 logits by stock's own operations, so that they equal those of a wrapped model."""
        multiplier, divisor = self._logit_factors
        logits = self.stock.get_output_embeddings()(hidden)
        return (logits if multiplier == divisor == 1 else logits * multiplier / divisor).float()

    def text_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return text_tensors(self.parts.decoder, self.stock.get_output_embeddings())

    def new_cache(self, variant: Variant, batch_size: int, prompt_end: PromptEnd = 0) -> HybridCache:
        head = self.head
        return HybridCache(
            geometry=self.geometry,
            variant=variant,
            stock=transformers().DynamicCache(config=self.parts.decoder.config),
            places=[mixer.layer_idx for mixer in self.parts.mixers],
            planned=self.geometry.sequence_bytes(variant, head.dtype),
            clock=new_clock(variant.format, batch_size, head.device, prompt_end),
            padding=torch.zeros(batch_size, dtype=torch.long, device=head.device),
        )

    def forward(
        self,
        ids: Tensor,
        variant: Variant,
        cache: Cache | None = None,
        mask: Tensor | None = None,
        recompute: bool = False,
        prompt_end: PromptEnd = 0,
        traced: bool = False,
    ) -> Output:
        if variant.lora is not None:
            plain = replace(variant, lora=None)
            return self.adapted(variant.lora)(ids, plain, cache, mask, recompute, prompt_end, traced)
        recompute = recompute or self.must_recompute
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": cache is not None}
        before = None
        if cache is not None:
            assert isinstance(cache, HybridCache)
            if self.placement is not None:
                cache.fetch_counts()
            before = cache.fork().stock if recompute else None
            inputs["cache"] = cache.stock
            mask = cache.take(ids, mask)
            cache.torn = True
            prompt_end = cache.clock[:, 1] if cache.clock is not None and variant.format.exact_prompt else None
        if mask is not None and not mask.all():  # padding takes no position
            inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :]}
        whole = Pass(
            lambda _: variant,
            prompt_end=prompt_end,
            prompt_piece=variant.prompt_piece,
            traced=traced,
            recompute=recompute,
            cache_before=before,
            scans_on=None if self.placement is None else ids.device,
        )
        try:
            with quietly():
                hidden = self.parts.decoder(**inputs, **{PASS: whole})[0]
        except SequenceOverflowError as overflow:
            overflow.hidden = overflow.hidden.to(self.head.dtype)
            if cache is not None:
                cache.torn = False
            raise
        if cache is not None:
            cache.torn = False
        return Output(hidden.to(self.head.dtype), list(whole.gate_logits.values()), list(whole.traces.values()))
