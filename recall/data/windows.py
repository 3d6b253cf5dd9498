"""From documents to token windows."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from recall.data.corpus import SEPARATOR
from recall.models.tokenizer import Tokenizer

_PIECE = 2**15  # characters; a tokenizer needs about a hundred bytes for each
_PIECES_AT_ONCE = 16
_WORD_GAP = re.compile(r"(?<= [a-z]{3}) (?=[a-z])")
_CONTEXT = 4  # the word before such a gap, and its space


def _pieces(text: str) -> Iterator[tuple[str, str]]:
    """(context, piece). Cuts fall between two plain words, where no token can span them."""
    start = 0
    while start < len(text):
        gap = _WORD_GAP.search(text, start + _PIECE)
        stop = gap.start() if gap else len(text)
        yield text[max(start - _CONTEXT, 0) : start], text[start:stop]
        start = stop


def tokenize(documents: list[str], tokenizer: Tokenizer) -> Tensor:
    """The tokens of the documents joined by a blank line, without BOS or EOS."""
    pieces, parts = _pieces(SEPARATOR.join(documents)), [np.empty(0, np.int32)]
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        # Some tokenizers treat a text's start specially, so each piece is encoded behind its context.
        encoded = tokenizer.encode_all([context + piece for context, piece in batch])
        for (context, _), ids in zip(batch, encoded, strict=True):
            parts.append(np.array(ids[len(tokenizer.encode(context)) :], np.int32))
    return torch.from_numpy(np.concatenate(parts))


def evenly_spaced(available: int, most: int) -> list[int]:
    count = min(available, most)
    return [index * (available - 1) // max(count - 1, 1) for index in range(count)]


def training_windows(tokens: Tensor, length: int, most: int) -> Tensor:
    """[windows, length], evenly spaced among the disjoint windows."""
    available = len(tokens) // length
    return tokens[: available * length].view(available, length)[evenly_spaced(available, most)].long()


def evaluation_windows(tokens: Tensor, targets: int, most: int) -> list[Tensor]:
    """Each holds one token more than its targets, so no target is scored twice. The last may be short."""
    starts = range(0, len(tokens) - 1, targets)
    return [tokens[starts[i] : starts[i] + targets + 1].long() for i in evenly_spaced(len(starts), most)]
