"""What a Mamba-2 and a GPT have in common when all their weights train."""

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

from recall.kernels.scan import require_finite
from recall.models.cache import LayerCache
from recall.models.gpt.model import Gpt, GptBlock, norm, write_gpt
from recall.models.mamba2.loaders import huggingface
from recall.models.mamba2.model import Block, Mamba2
from recall.models.tokenizer import Tokenizer
from recall.models.variant import Variant
from recall.state.formats import FP32
from recall.state.packing import PromptEnd

LanguageModel = Mamba2 | Gpt
EXACT = Variant(FP32)


def hidden_states(
    model: LanguageModel, ids: Tensor, variant: Variant = EXACT, prompt_end: PromptEnd = 0, recompute: bool = False
) -> Tensor:
    if isinstance(model, Gpt):
        return model(ids)
    return model(ids, variant, recompute=recompute, prompt_end=prompt_end).hidden


def trainable_copy(model: LanguageModel, device: torch.device) -> LanguageModel:
    return deepcopy(model).to(device, torch.float32).requires_grad_()


def write_model(folder: Path, model: LanguageModel, tokenizer: Tokenizer, eos: int | None = None) -> None:
    if isinstance(model, Gpt):
        write_gpt(folder, model, tokenizer)
    else:
        huggingface.write(folder, model, tokenizer, eos)


class NextButOne(nn.Module):
    """One more block of the model's own kind, which sees a hidden state and the token after it."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        width = model.head.shape[1]
        self.merge_proj = nn.Linear(2 * width, width, bias=False)
        self.block = GptBlock(model.shape) if isinstance(model, Gpt) else Block(model.geometry, 0)

    def forward(self, model: LanguageModel, hidden: Tensor, following: Tensor) -> Tensor:
        """Hidden states for the shared head."""
        embed = model.embeddings if isinstance(model, Gpt) else model.backbone.embeddings
        merged = self.merge_proj(torch.cat([norm(hidden), norm(embed(following))], dim=-1)).float()
        if isinstance(model, Gpt):
            return norm(self.block(merged))
        past = LayerCache.zeros(model.geometry, FP32, len(merged), merged.device, None)
        mixed = self.block(merged, EXACT, past, None)
        require_finite([mixed.finite], FP32)
        return model.backbone.norm_f(mixed.out)
