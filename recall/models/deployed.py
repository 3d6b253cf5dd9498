"""The model that users hold: a base, a state format, and what an export adds."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from recall.errors import InputError
from recall.models.base import Base, checked_device, load_base
from recall.models.cache import Cache
from recall.models.export import ADAPTER, MANIFEST, base_origin, open_export, read_export, require_format, trained_dtype
from recall.models.generation import Sampling, generate, length_sorted_batches, prefill
from recall.models.source import Source
from recall.models.speculation import require_same_tokenizer, speculate
from recall.models.variant import Variant, uncalibrated
from recall.state.formats import StateFormat
from recall.state.packing import PromptEnd
from recall.state.presets import resolve

MAX_PROMPT_CHARACTERS = 16 * 2**20
_SURROGATE = re.compile("[\ud800-\udfff]")  # from broken JSON escapes, or arguments that are not UTF-8


def _require_count(name: str, value: int, least: int) -> None:
    if type(value) is not int or value < least:
        raise InputError(f"{name} must be a whole number, at least {least}; got {value!r}")


class Model:
    """Made by `recall.load`."""

    def __init__(self, base: Base, variant: Variant) -> None:
        self._base, self._variant = base, variant

    @property
    def state(self) -> StateFormat:
        return self._variant.format

    def encode(self, text: str) -> list[int]:
        """Token ids, with no BOS or EOS added."""
        if found := _SURROGATE.search(text):
            raise InputError(f"the text holds {found[0]!a}, which is not a Unicode character")
        return self._base.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._base.tokenizer.decode([int(token) for token in ids])

    def new_cache(self, batch_size: int, *, prompt_end: PromptEnd = None) -> Cache:
        """An empty packed cache. Its `nbytes` changes only with a hybrid's attention, and inside an exact prompt,
        whose length in tokens is `prompt_end`."""
        _require_count("batch_size", batch_size, 1)
        return self._base.model.new_cache(self._variant, batch_size, prompt_end)

    @torch.no_grad()
    def logits(
        self, ids: Tensor | Sequence[Sequence[int]], cache: Cache | None = None, *, prompt_end: PromptEnd = None
    ) -> Tensor:
        """[batch, tokens] -> FP32 [batch, tokens, vocabulary]. A `cache` is continued and advanced."""
        model = self._base.model
        ids = self._checked_ids(ids).to(model.head.device)
        if cache is None:
            cache = self.new_cache(len(ids), prompt_end=prompt_end)
        if cache.batch_size != len(ids):
            raise InputError(f"the cache holds {cache.batch_size} sequences, but ids has {len(ids)}")
        theirs, ours = (
            (g, variant.format, variant.layers)
            for g, variant in ((cache.geometry, cache.variant), (model.geometry, self._variant))
        )
        if cache.tables is not self._variant.tables or theirs != ours:
            raise InputError("the cache was made by another model")
        if cache.torn:
            raise InputError("an earlier call failed while it was advancing this cache; make a new one")
        if prompt_end is not None:
            cache.states[0].require_prompt_end(prompt_end)
        logits, done = torch.empty(*ids.shape, model.geometry.vocabulary, device=ids.device), 0
        for hidden in prefill(model, self._variant, ids, cache):
            logits[:, done : done + hidden.shape[1]] = model.logits(hidden)
            done += hidden.shape[1]
        return logits

    def _checked_ids(self, given: Tensor | Sequence[Sequence[int]]) -> Tensor:
        try:
            ids = torch.as_tensor(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"ids must be integers shaped [batch, tokens]: {error}") from error
        if ids.ndim != 2 or ids.numel() == 0:
            raise InputError(f"ids must be shaped [batch, tokens] and not be empty; got {list(ids.shape)}")
        if ids.is_floating_point() or ids.dtype == torch.bool:
            raise InputError(f"ids must be integers, not {ids.dtype}")
        ids, size = ids.long(), self._base.model.geometry.vocabulary
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise InputError(f"the id {int(outside[0])} is outside the vocabulary (0 to {size - 1})")
        return ids

    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int = 12,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        batch_size: int = 32,
        draft: "Model | None" = None,
    ) -> list[str]:
        """The text that follows each prompt, up to EOS. Greedy, unless `temperature` is above 0.

        With a `draft` model it is the same greedy text, found by speculative decoding.
        """
        if isinstance(prompts, str):
            raise InputError("prompts must be a list of strings; put a single prompt in a list")
        _require_count("max_new_tokens", max_new_tokens, 0)
        _require_count("batch_size", batch_size, 1)
        sampling, encoded = Sampling(temperature, top_k, top_p, seed), []
        for number, prompt in enumerate(prompts, start=1):
            if not isinstance(prompt, str) or len(prompt) > MAX_PROMPT_CHARACTERS:
                raise InputError(f"prompt {number} must be a string of at most {MAX_PROMPT_CHARACTERS} characters")
            encoded.append(self._base.tokenizer.prompt_ids(prompt))
            if not (prompt and encoded[-1]):
                raise InputError(f"prompt {number} is empty")
        if draft is not None:
            if temperature:
                raise InputError("speculative decoding is greedy, so draft= cannot go with a temperature")
            require_same_tokenizer(self._base, draft._base)
            pair = (self._base, self._variant), (draft._base, draft._variant)
            return [self._base.tokenizer.continuation(x, speculate(*pair, x, max_new_tokens).tokens) for x in encoded]
        outputs: dict[int, str] = {}
        for batch in length_sorted_batches(encoded, batch_size):
            texts = generate(self._base, self._variant, [encoded[i] for i in batch], max_new_tokens, sampling)
            outputs.update(zip(batch, texts, strict=True))
        return [outputs[index] for index in range(len(encoded))]


def load(
    source: str | os.PathLike[str],
    state: str | StateFormat | None = None,
    device: str | torch.device = "cpu",
    *,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    dtype: str = "auto",
) -> Model:
    """Load an `export/` or `calibration/` folder, or a base: a folder, a hub id, "bundled" or "bundled_delta".

    An export brings its own state format, and finds its base by its manifest unless `base` says where that
    is now. A base runs with `state`: a preset's name or a `StateFormat`, "s16" by default.
    """
    place, device = Source(os.fspath(source), revision), checked_device(device)
    tokenizer = None if tokenizer is None else os.fspath(tokenizer)
    folder = place.folder
    if folder is not None and any((folder / name).exists() for name in (MANIFEST, ADAPTER)):
        loaded = _base_of(folder, base, revision, device, dtype, tokenizer)
        variant = read_export(folder, loaded)
        require_format(folder, variant, state, loaded.model.geometry.state_size)
        return Model(loaded, variant)
    if folder is not None and (folder / "report.json").exists():
        exports = ", ".join(str(path.parent) for path in sorted(folder.glob(f"**/{MANIFEST}")))
        raise InputError(f"{folder} is a run; load one of the models in it: {exports or folder / 'export'}")
    if base is not None:
        raise InputError(f"base= says where an export's base is, but {place.name} is not an export")
    loaded = load_base(place, device, dtype, tokenizer)
    format = resolve("s16" if state is None else state, loaded.model.geometry.state_size)
    return Model(loaded, uncalibrated(format, loaded.model.geometry.table_shape, loaded.model.head.device))


def _base_of(
    export: Path,
    base: str | os.PathLike[str] | None,
    revision: str | None,
    device: torch.device,
    dtype: str,
    tokenizer: str | None,
) -> Base:
    manifest = open_export(export)
    named, dtype = base_origin(export, manifest), trained_dtype(manifest, device) if dtype == "auto" else dtype
    try:
        place = Source(named["source"], named["revision"]) if base is None else Source(os.fspath(base), revision)
    except InputError as error:
        raise InputError(f"the base of {export} cannot be found ({error}); say where it is with base=") from error
    return load_base(place, device, dtype, tokenizer or named["tokenizer"]).as_exported(manifest)
