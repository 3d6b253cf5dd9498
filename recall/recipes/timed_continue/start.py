"""The weights that a timed continuation starts from."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from recall.models.base import load_base
from recall.models.gpt.model import GPT_MANIFEST, read_gpt
from recall.models.interface import LanguageModel
from recall.models.source import Source
from recall.models.tokenizer import Tokenizer
from recall.provenance.binding import Binding
from recall.provenance.hashing import data_sha256
from recall.recipes.pretrain.delta_model import DeltaNet
from recall.recipes.pretrain.vocabulary import given_tokenizer
from recall.recipes.timed_continue.origin import TimedContext
from recall.runs.inputs import open_base
from recall.runs.stage import FinishedStage
from recall.runs.validation import WEIGHT_COPIES


@dataclass(frozen=True)
class Start:
    model: LanguageModel
    tokenizer: Tokenizer
    sha256: str
    numerics: Binding = field(default_factory=dict)
    files: dict[Path, str] = field(default_factory=dict)  # of a base

    @property
    def eos(self) -> int | None:
        return next(iter(self.tokenizer.conventions.eos), None)

    @classmethod
    def of_base(cls, context: TimedContext) -> "Start":
        base = open_base(context, training=True, copies=WEIGHT_COPIES)
        return cls(
            base.model, base.tokenizer, data_sha256([base.sha256, base.tokenizer_sha256]), base.numerics, base.files
        )

    @classmethod
    def of_parent(cls, context: TimedContext, parent: FinishedStage) -> "Start":
        """The parent's checkpoint will replace the weights. Its export says what the model is."""
        folder, sha256, delta = parent.export, parent.files[parent.checkpoint], context.settings.pretrain.delta
        if delta is not None or (folder / GPT_MANIFEST).exists():
            model, _ = read_gpt(folder) if delta is None else DeltaNet.read(folder, delta)
            return cls(model, given_tokenizer(str(folder)), sha256)
        base = load_base(Source(folder), torch.device("cpu"), "float32")
        return cls(
            base.model, base.tokenizer, sha256, {k: x for k, x in base.numerics.items() if k.startswith("code.")}
        )
