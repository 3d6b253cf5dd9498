"""The interface between a model family and everything that calibrates, trains, scores or deploys it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, cast

import torch
from torch import Tensor, nn

from recall.files.tokenizer_files import write_tokenizer_config
from recall.kernels.linear import rowwise
from recall.models.cache import Cache
from recall.models.head import Head
from recall.models.lora import Lora, mamba2_sizes
from recall.models.placement.interface import Placement
from recall.models.shape import Shape
from recall.models.variant import Variant
from recall.provenance.durable import write_bytes
from recall.state.formats import StateFormat
from recall.state.packing import PromptEnd, State
from recall.text.tokenizer import Tokenizer


class Trace(Protocol):
    """What one layer's scan read and gave, which is enough to run it again and to calibrate it."""

    @property
    def y(self) -> Tensor:
        """The scan's output, [batch, T, H, P]."""

    @property
    def C(self) -> Tensor:
        """The vectors that the state is read with, [batch, T, G, N]."""

    def detached(self) -> Self: ...

    def arranged(self, variant: Variant, layer: int) -> Self:
        """Returns a trace that was made without tables as it would be with those of `variant`."""

    def rerun(
        self, format: StateFormat, state: State | None = None, prompt_end: PromptEnd = None
    ) -> tuple[Tensor, State]:
        """Returns the output and the last state of a scan of the same inputs in another format."""

    def by_head(self) -> Self:
        """Returns the same scan with every head as a group of its own."""

    def state_rows(self, probe: Tensor, start: State | None = None) -> Tensor:
        """Returns [G, T, N] for one sequence: the carried state's rows, summed with the weights in `probe`.

        `start` is the FP32 state that the scan began with.
        """

    def gradient_rows(self, dy: Tensor, like: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the same for the gradient to that state, given the gradient `dy` to the output.

        `like` draws the weights from the values that are written, with their size and random signs.
        """


def joined(traces: Sequence[Trace]) -> Trace:
    """Returns the traces of consecutive pieces of a sequence as one. Each field of a trace is [batch, T, ...]."""
    pieces = cast("Sequence[Any]", traces)
    return pieces[0]._make(torch.cat(field, dim=1) for field in zip(*pieces, strict=True))


class Output(NamedTuple):
    hidden: Tensor  # [batch, T, d_model], ready for the head
    gate_logits: list[Tensor]  # of the adapter's routers: [batch, T] for each adapted layer, unless it is decoding
    traces: list[Trace]  # for each recurrent layer, if asked for


class LanguageModel(nn.Module, ABC):
    """Any causal model. This much is enough to train all of its weights and to score given tokens."""

    @property
    @abstractmethod
    def head(self) -> Head: ...

    @abstractmethod
    def forward(self, ids: Tensor, variant: Variant, *, recompute: bool = False, prompt_end: PromptEnd = 0) -> Output:
        """`recompute` runs each layer again in backward. `prompt_end` is for a format with an exact prompt."""

    @abstractmethod
    def save(self, folder: Path, tokenizer: Tokenizer, eos: int | None = None) -> None:
        """Writes a folder that the family's loader opens. `eos` replaces the tokenizer's own."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns FP32 logits, whose bits do not depend on how many tokens are computed together."""
        head = self.head
        return head(hidden) if head.own_sums else head.finish(rowwise.linear(hidden, head.weight))


class RecurrentModel(LanguageModel):
    """A model that decodes on a cache. Any recurrent layers of it can be quantized, calibrated and adapted."""

    geometry: Shape
    placement: Placement | None = None  # if it has one, only a layer's own forward may read that layer's weights

    @property
    def must_recompute(self) -> bool:
        """Whether a pass would otherwise keep a copy of every layer's weights until its backward."""
        return self.placement is not None and self.placement.lends_copies and torch.is_grad_enabled()

    def new_lora(self, rank: int, seed: int = 0, portable: bool = False) -> Lora:
        """Returns a fresh LoRA, on the CPU. A `portable` one leaves out what PEFT refuses: a Mamba's `out_proj`."""
        return Lora(self.geometry, rank, seed, mamba2_sizes(self.geometry, ("in_proj",)) if portable else None)

    def peft_targets(self, lora: Lora) -> tuple[dict[str, str], bool]:
        """Returns transformers' name for each layer that `lora` changes, and whether their weights are transposed.

        There are no names if PEFT would refuse one.
        """
        names = {key: "backbone.layers.{}.mixer.{}".format(*key.split("_", 1)) for key in lora.sizes}
        return {} if "0_out_proj" in names else names, False

    def save_tokenizer(self, folder: Path, tokenizer: Tokenizer, eos: int | None) -> None:
        """Writes the tokenizer, its chat template and the generation config, for transformers to open."""
        write_bytes(folder / tokenizer.file_name, tokenizer.serialized())
        write_tokenizer_config(folder, tokenizer, eos)

    @abstractmethod
    def text_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields every stored tensor that decides the text: transformers' `decoder.*`, and `head.*` even if tied."""

    @abstractmethod
    def new_cache(self, variant: Variant, batch_size: int, prompt_end: PromptEnd = 0) -> Cache: ...

    @abstractmethod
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
        """`cache` is continued and advanced; `prompt_end` is for a pass without one.

        `mask` is False on padding, which may only come before a sequence's first token. `traced` returns what
        every scan saw, and makes the output differentiable in it even if all weights are frozen.
        """

    def ending(self, count: int, ids: Tensor, variant: Variant, *args: Any, **kwargs: Any) -> Output:
        """Is a forward pass that returns the hidden states of the last `count` tokens, and may skip the others'."""
        output: Output = self(ids, variant, *args, **kwargs)
        return output._replace(hidden=output.hidden[:, -count:])
