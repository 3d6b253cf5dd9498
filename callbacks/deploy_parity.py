"""Proofs 3 and 6: an export, read from disk and run on the packed cache, is the training forward bit for bit."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recall.errors import ProofError
from recall.models.base import Base
from recall.models.deployed import Model
from recall.models.export import read_export
from recall.provenance.hashing import tensors_sha256
from recall.training.module import Hook, TrainingModule


def _sha256(logits: Tensor) -> str:
    return tensors_sha256({"logits": logits})


class DeployParity(Hook):
    """Prefill must be equal. Decoding is measured too, but a platform's matmul may break it.

    `before` is the export that training starts from: the parent's, or the calibration, which a fresh
    adapter must not change. `required` is the hash that its output must have, if the code has changed.
    """

    def __init__(self, base: Base, probe: list[int], before: Path, after: Path, required: str | None = None) -> None:
        self.base, self.probe, self.before, self.after, self.required = base, probe, before, after, required

    def _measure(self, module: TrainingModule[Any], export: Path) -> dict[str, Any]:
        ids = torch.tensor([self.probe], device=module.ranks.device)
        prompt_end = len(self.probe) // 2  # so that an exact prompt is checked on both sides of its end
        trained = self.base.model.logits(module(ids, prompt_end).hidden).detach()
        deployed = Model(self.base, read_export(export, self.base))
        whole, stepped = (deployed.new_cache(1, prompt_end=prompt_end) for _ in range(2))
        size, expected = whole.nbytes, _sha256(trained)
        if _sha256(prefilled := deployed.logits(ids, whole)) != expected:
            gap = float((prefilled - trained).abs().max())
            raise ProofError(f"deploy parity: {export} differs from the training forward by up to {gap:.3g}")
        decoded = torch.cat([deployed.logits(token, stepped) for token in ids.split(1, dim=1)], dim=1)
        if {whole.nbytes, stepped.nbytes} != {size}:
            raise ProofError(f"deploy parity: the cache grew from {size} to {stepped.nbytes} bytes")
        return {
            "probe": " ".join(map(str, self.probe)),
            "logits_sha256": expected,
            "prefill_equal": True,
            "decode_equal": _sha256(decoded) == expected,
            "decode_max_difference": float((decoded - trained).abs().max()),
            "cache_bytes": size,
        }

    def start(self, module: TrainingModule[Any]) -> None:
        if module.progress.attempts:  # resumed past the start; the receipt came with the checkpoint
            return
        found = self._measure(module, self.before)
        if self.required not in (None, found["logits_sha256"]):
            raise ProofError(
                "deploy parity: the numerical code has changed since the parent, and no longer "
                "reproduces the parent's probe output; continue with the release that trained it"
            )
        module.attest("parity_start", **found)

    def end(self, module: TrainingModule[Any]) -> None:
        found, size = self._measure(module, self.after), module.receipts["parity_start"]["cache_bytes"]
        if found["cache_bytes"] != size:
            raise ProofError(f"deploy parity: the cache was {size} bytes and is now {found['cache_bytes']}")
        module.attest("parity_end", **found)
