"""The model that users hold: a base, a state format, and what an export adds."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, wraps
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from recall.arguments import file_path, items, number, whole_number
from recall.errors import InputError, NumericalError
from recall.models.base import Base
from recall.models.cache import Cache
from recall.models.cache_file import Owner, read_cache, require_owner
from recall.models.modes import default_modes, in_default_modes
from recall.models.trail import Trail
from recall.models.variant import Variant
from recall.provenance.hashing import data_sha256, tensors_sha256
from recall.serving.generation import Reader, Sampling, failed_rows
from recall.serving.overflows import report_overflow
from recall.serving.speculation import BLOCK, require_same_tokens
from recall.serving.texts import Request, TextOrError, TextWriter
from recall.serving.transcript import Stop, checked_stops
from recall.state.formats import StateFormat
from recall.state.packing import PromptEnd
from recall.text.prompts import Prompt, checked_ids, checked_text, is_chat, listed_prompts

_NO_END = 2**31 - 1  # of an exact prompt that `generate` is going to end

P = ParamSpec("P")
R = TypeVar("R")


def _in_its_modes(method: Callable[Concatenate["Model", P], R]) -> Callable[Concatenate["Model", P], R]:
    @wraps(method)
    def call(model: "Model", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with default_modes(model._on_gpu):
            return method(model, *args, **kwargs)

    return call


def _side_by_side(parts: Iterator[Tensor], T: int) -> Tensor:
    """Joins the logits of passes over `T` tokens as they come, so that they are never held twice."""
    done = 0
    for part in parts:
        if part.shape[1] == T:
            whole = part
            continue
        if not done:
            whole = part.new_empty(len(part), T, part.shape[2])
        whole[:, done : done + part.shape[1]] = part
        done += part.shape[1]
    return whole


class Model:
    """Made by `recall.load`. No call changes it, so threads may share one."""

    def __init__(self, base: Base, variant: Variant) -> None:
        self._base = base
        self._variant = variant
        self._uncut = replace(variant, prompt_piece=None)
        self._on_gpu = base.model.head.device.type == "cuda"

    @property
    def state(self) -> StateFormat:
        """The format in which the recurrent state is kept."""
        return self._variant.format

    @cached_property
    def _identity(self) -> Owner:
        """All that a cache's content depends on. It is the same in every process and on every device."""
        base = self._base
        variant = self._variant
        parts = {"tables": variant.tables, "adapter": variant.adapter, "lora": variant.lora}
        tensors = {
            name: x.state_dict() if isinstance(x, nn.Module) else {"": x} for name, x in parts.items() if x is not None
        }
        plugins = {f"{kind} plug-in": plugin.sha256 for kind, plugin in variant.plugins.items()}
        return plugins | {
            "base": base.sha256,
            "tokenizer": base.tokenizer_sha256,
            "state format": data_sha256([variant.format.plain(), variant.layers]),
            "tables or adapter": data_sha256({name: tensors_sha256(each) for name, each in tensors.items()}),
            "dtype": str(base.model.head.dtype),
        }

    def encode(self, text: str) -> list[int]:
        """Returns token ids, with no BOS or EOS added."""
        return self._base.tokenizer.encode(checked_text(text))

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """Returns the ids that `generate` reads: text behind any BOS, or messages through the chat template."""
        return self._base.tokenizer.prompt_ids(prompt)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of token ids."""
        return self._base.tokenizer.decode(checked_ids(ids, self._base.model.geometry.vocabulary))

    @_in_its_modes
    def new_cache(self, batch_size: int, *, prompt_end: PromptEnd = None) -> Cache:
        """Returns an empty packed cache. `prompt_end` is the length in tokens of an exact prompt.

        Without it every token is rounded. Its `nbytes` changes only with a hybrid's attention.
        """
        batch_size = whole_number("batch_size", batch_size, 1)
        cache = self._base.model.new_cache(self._variant, batch_size, prompt_end)
        cache.owner = self._identity
        cache.trails = (Trail(),) * batch_size
        return cache

    def _require_own(self, cache: object) -> None:
        if not isinstance(cache, Cache):
            raise InputError(f"a cache comes from new_cache, prefill or load_cache; got {type(cache).__name__}")
        require_owner(cache.owner, self._identity, "the cache")
        cache.require_whole()
        if cache.device != self._base.model.head.device:
            raise InputError(f"the cache is on {cache.device}; save and load_cache bring it to this model's device")

    def _allocated(self, cache: Cache) -> Cache:
        """transformers allocates at the first token, so a hybrid's empty cache is given padding.

        Of that it is given two tokens, because stock code ignores the mask of a single one.
        """
        if cache.allocated:
            return cache
        cache = cache.fork()
        ids = torch.zeros(cache.batch_size, 2, dtype=torch.long, device=cache.device)
        self._base.model(ids, self._variant, cache, ids.bool())
        return cache

    @_in_its_modes
    def join(self, caches: Iterable[Cache]) -> Cache:
        """Returns a new cache of all the sequences of `caches`, in order. They may differ in length."""
        listed = items(caches)
        if not listed:
            raise InputError("join takes a list of at least one cache")
        for cache in listed:
            self._require_own(cache)
        if any(cache.allocated for cache in listed):
            listed = [self._allocated(cache) for cache in listed]
        first, *later = listed
        return first.joined(later)

    @_in_its_modes
    def load_cache(self, path: str | os.PathLike[str]) -> Cache:
        """Returns the cache that `cache.save` wrote. A file of any other model is refused."""
        file = file_path(path)
        like = self.new_cache(1)
        tensors = {name: x.to(like.device) for name, x in read_cache(file, self._identity).items()}
        if any(not name.startswith("state.") for name in tensors.keys() - like.tensors().keys()):
            like = self._allocated(like)
        try:
            return like.restored(tensors)
        except InputError as error:
            raise InputError(f"{file} cannot be used: {error}") from error

    @staticmethod
    def _advance(reader: Reader, ids: Tensor, cache: Cache) -> Iterator[Tensor]:
        """Yields the hidden states pass by pass. The cache counts as torn until it has read them all."""
        for hidden in reader.read(ids, cache):
            cache.torn = True
            yield hidden
        cache.trails = tuple(trail.after(row) for trail, row in zip(cache.trails, ids.tolist(), strict=True))
        cache.torn = False

    @_in_its_modes
    def logits(
        self, ids: Tensor | Sequence[Sequence[int]], cache: Cache | None = None, *, prompt_end: PromptEnd = None
    ) -> Tensor:
        """[batch, tokens] -> FP32 [batch, tokens, vocabulary]. A `cache` is continued and advanced.

        The tokens of an exact prompt in one call are one piece, as in a wrapped model.
        A sequence that leaves the finite range gets NaN, now and in later calls on that cache, and a warning names it.
        """
        model = self._base.model
        ids = self._checked_ids(ids).to(model.head.device)
        if cache is None:
            cache = self.new_cache(len(ids), prompt_end=prompt_end)
        self._require_own(cache)
        if cache.batch_size != len(ids):
            raise InputError(f"the cache holds {cache.batch_size} sequences, but ids has {len(ids)}")
        if prompt_end is not None and cache.geometry.recurrent:
            cache.states[0].require_prompt_end(prompt_end)
        reader = Reader(model, self._uncut)
        logits = _side_by_side(map(model.logits, self._advance(reader, ids, cache)), ids.shape[1])
        failed = failed_rows(logits)
        report_overflow("row", failed, len(ids), reader.cause, "and the logits there are NaN")
        logits[failed] = torch.nan
        return logits

    def _checked_ids(self, given: Tensor | Sequence[Sequence[int]]) -> Tensor:
        try:
            ids = torch.as_tensor(given)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise InputError(f"ids must be integers shaped [batch, tokens]: {error}") from error
        if ids.ndim != 2 or ids.numel() == 0:
            raise InputError(f"ids must be shaped [batch, tokens] and not be empty; got {list(ids.shape)}")
        if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise InputError(f"ids must be integers, not {ids.dtype}")
        ids = ids.long()
        size = self._base.model.geometry.vocabulary
        outside = ids[(ids < 0) | (ids >= size)]
        if len(outside):
            raise InputError(f"the id {int(outside[0])} is outside the vocabulary (0 to {size - 1})")
        return ids

    @_in_its_modes
    def prefill(self, prefix: Prompt, cache: Cache | None = None, *, prompt_end: PromptEnd = None) -> Cache:
        """Returns a new cache of one sequence that has read `prefix`, for `generate` to carry on from.

        It computes no logits. `prefix` follows what `cache` holds, as a prompt does, and messages are read as the start
        of a longer conversation. An exact prompt goes on, unless `prompt_end` says where it ends. The state
        is rounded at the prefix's end, and wherever `generate` would round it.
        """
        if cache is None:
            cache = self.new_cache(1, prompt_end=_NO_END if prompt_end is None else prompt_end)
        self._require_own(cache)
        if cache.batch_size != 1:
            raise InputError(f"prefill reads one sequence, and the cache holds {cache.batch_size}; select one")
        if prompt_end is not None and cache.geometry.recurrent:
            cache.states[0].require_prompt_end(prompt_end)
        ids = self._ids_after(prefix, cache.trails[0], "the prefix", as_prefix=True)
        cache = cache.fork()
        reader = Reader(self._base.model, self._variant)
        for hidden in self._advance(reader, torch.tensor([ids], dtype=torch.long, device=cache.device), cache):
            if not hidden.isfinite().all():
                raise NumericalError(f"the prefix failed: {reader.cause}")
        return cache

    def _ids_after(self, prompt: Prompt, before: Trail, name: str, as_prefix: bool = False) -> list[int]:
        """Returns what is left to read. Text and ids follow a cached prefix, and a chat repeats it.

        Of a chat that is a prefix there may be nothing to read, because its template may yet rewrite all of it.
        """
        tokenizer = self._base.tokenizer
        try:
            ids = tokenizer.prefix_ids(prompt) if as_prefix else tokenizer.prompt_ids(prompt)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        if as_prefix and is_chat(prompt) and before.begins(ids):
            return ids[before.length :]
        if not (len(prompt) and ids):
            raise InputError(f"{name} is empty")
        if is_chat(prompt):
            if len(ids) <= before.length or not before.begins(ids):
                raise InputError(
                    f"{name} does not carry on from the cache's {before.length} tokens; give the whole chat"
                )
            return ids[before.length :]
        if isinstance(prompt, str) and before.length:
            return ids[len(tokenizer.conventions.bos) :]
        return ids

    def _requests(self, prompts: Iterable[Prompt], cache: Cache | None, most: int) -> list[Request]:
        """`most` tokens may follow each prompt, of which the last is never read."""
        listed = listed_prompts(prompts)
        if cache is not None:
            self._require_own(cache)
            if cache.batch_size not in (1, len(listed)):
                raise InputError(f"the cache holds {cache.batch_size} sequences, for {len(listed)} prompt(s)")
        requests = []
        for index, prompt in enumerate(listed):
            row = 0 if cache is None or cache.batch_size == 1 else index
            before = Trail() if cache is None else cache.trails[row]
            ids = self._ids_after(prompt, before, f"prompt {index + 1}")
            read = before.length + len(ids) + most - 1
            self._base.model.geometry.require_positions(read, f"with max_new_tokens={most}, prompt {index + 1}")
            requests.append(Request(ids, row, before))
        return requests

    def _writer(self, max_new_tokens: int, sampling: Sampling, stop: Stop) -> TextWriter:
        most = whole_number("max_new_tokens", max_new_tokens, 0)
        return TextWriter(self._base, self._variant, most, sampling, checked_stops(stop))

    def _drafted(
        self, writer: TextWriter, requests: list[Request], draft: "Model", tokens: int, confidence: float
    ) -> list[TextOrError]:
        block = whole_number("draft_tokens", tokens, 1)
        least = number("draft_confidence", confidence)
        if not 0 <= least <= 1:
            raise InputError(f"draft_confidence must be from 0 to 1, not {least}")
        ours = self._base
        theirs = draft._base
        require_same_tokens(ours.tokenizer, theirs.tokenizer, ours.origin["source"], theirs.origin["source"])
        return [writer.drafted(request, (theirs, draft._variant), block, least) for request in requests]

    @_in_its_modes
    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 12,
        *,
        stop: Stop = None,
        cache: Cache | None = None,
        temperature: float | None = 0.0,
        top_k: int | None = None,
        top_p: float | None = 1.0,
        seed: int = 0,
        batch_size: int = 32,
        draft: "Model | None" = None,
        draft_tokens: int = BLOCK,
        draft_confidence: float = 0.0,
    ) -> list[str | None]:
        """Returns the text that follows each prompt, up to EOS or a `stop` string. It is greedy by default.

        A prompt whose state leaves the finite range gives None, and a warning names it. If all do, that is an error.

        Args:
            prompts: A list, each item of which is text, token ids or chat messages.
            max_new_tokens: The most tokens that follow a prompt. A model's thought counts among them.
            stop: A string or a list of them. A result ends before the first, even one that spans tokens.
            cache: A prefix to carry on from, with one sequence for all prompts or one for each. It is not changed.
            temperature: Above 0, the tokens are sampled.
            top_k: Samples among so many of the likeliest tokens.
            top_p: Samples among the likeliest tokens that hold this share of the probability.
            seed: Each prompt's generator is seeded from it and the prompt, so change it for a second sample.
            batch_size: How many prompts are decoded together. A finished one leaves the batch. Prompts of very
                different lengths are read in separate passes, so a short one does not pay for a long one.
            draft: A loaded drafter, with which the same greedy text is found by speculative decoding.
            draft_tokens: The most tokens that the drafter guesses at a time.
            draft_confidence: The drafter stops guessing where its confidence falls below this.
        """
        batch_size = whole_number("batch_size", batch_size, 1)
        sampling = Sampling.given(temperature, top_k, top_p, seed)
        writer = self._writer(max_new_tokens, sampling, stop)
        requests = self._requests(prompts, cache, writer.max_new_tokens)
        if draft is not None:
            if not isinstance(draft, Model):
                raise InputError(f"draft must be a model from recall.load; got {type(draft).__name__}")
            if sampling.temperature:
                raise InputError("speculative decoding is greedy, so draft= cannot go with a temperature")
            if cache is not None:
                raise InputError("the drafter has not read what the cache holds, so draft= cannot go with cache=")
            texts = self._drafted(writer, requests, draft, draft_tokens, draft_confidence)
        elif draft_tokens != BLOCK or draft_confidence:
            raise InputError("draft_tokens and draft_confidence need a drafter, given as draft=")
        else:
            texts = writer.texts(requests, cache, batch_size)
        failed = [place for place, text in enumerate(texts, 1) if not isinstance(text, str)]
        if failed:
            report_overflow("prompt", failed, len(texts), str(texts[failed[0] - 1]), "and got no output")
        return [text if isinstance(text, str) else None for text in texts]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 12,
        *,
        stop: Stop = None,
        cache: Cache | None = None,
        temperature: float | None = 0.0,
        top_k: int | None = None,
        top_p: float | None = 1.0,
        seed: int = 0,
    ) -> Iterator[str]:
        """Returns the pieces of what `generate` gives for one prompt, each computed when it is asked for.

        The arguments are checked at once. No piece is empty, or holds half a character or a part of a stop string.
        """
        writer = self._writer(max_new_tokens, Sampling.given(temperature, top_k, top_p, seed), stop)
        (request,) = self._requests([prompt], cache, writer.max_new_tokens)
        with default_modes():
            own = None if cache is None else cache.fork()  # the caller may advance theirs before the first piece
        return in_default_modes(writer.stream(request, own), self._on_gpu)
