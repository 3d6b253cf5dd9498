"""What a Mamba-2 and a GPT have in common when all their weights train."""

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor

from recall.models.gpt.model import Gpt, write_gpt
from recall.models.mamba2.loaders import huggingface
from recall.models.mamba2.model import Mamba2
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
