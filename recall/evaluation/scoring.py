"""Running one arm on the packed cache. Every case and window leaves a row of evidence."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.models.base import Base
from recall.models.generation import Sampling, generate, length_sorted_batches, prefill
from recall.models.interface import RecurrentModel
from recall.models.variant import Variant
from recall.provenance.documents import Document
from recall.tasks.interface import Case, Verdict


def case_batches(cases: list[Case], base: Base, size: int) -> list[list[tuple[Case, list[int]]]]:
    prompts = [base.tokenizer.encode(case.prompt) for case in cases]
    return [[(cases[i], prompts[i]) for i in batch] for batch in length_sorted_batches(prompts, size)]


def answer_cases(
    base: Base, variant: Variant, batch: list[tuple[Case, list[int]]], max_new_tokens: int, verdict: Verdict
) -> Iterator[Document]:
    outputs = generate(base, variant, [prompt for _, prompt in batch], max_new_tokens, Sampling())
    for (case, _), output in zip(batch, outputs, strict=True):
        yield vars(case) | {"output": output, "correct": verdict(output, case.answer)}


@torch.no_grad()
def score_window(model: RecurrentModel, variant: Variant, index: int, window: Tensor, chunk: int) -> Document:
    """Returns the loss of a window that is read from a fresh state. No part of a window counts as a prompt."""
    window = window.to(model.head.device)
    hidden = torch.cat(list(prefill(model, variant, window[None, :-1], model.new_cache(variant, 1))), dim=1)[0]
    losses = [
        F.cross_entropy(model.logits(rows), targets, reduction="none")
        for rows, targets in zip(hidden.split(chunk), window[1:].split(chunk), strict=True)
    ]
    return {"window": index, "targets": len(hidden), "nll": math.fsum(torch.cat(losses).tolist())}
