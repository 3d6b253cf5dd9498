"""Which of a folder's files are for training, validation and testing, where their names plainly say so."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from recall.data.text_files import uncompressed

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "confirm"), "test"),
}
_FILLER = re.compile(r"(?:data|dataset|set|split|part|shard|chunk|of|v)?\d*|(?=.*\d)[0-9a-f]{8,}")
_ABOUT = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_LISTED = 3  # names in a sentence


class Splits(NamedTuple):
    train: list[Path]  # all the files, if no split is named
    validation: list[Path]
    test: list[Path]
    left: list[Path]  # those that name no split, where others name both training and a held-out one


def is_about_data(path: Path) -> bool:
    """Returns whether a file describes a data set, as a README does, and is no part of it."""
    return _ABOUT.fullmatch(path.name) is not None


def listed(paths: list[Path]) -> str:
    more = f" and {len(paths) - _LISTED:,} more" * (len(paths) > _LISTED)
    return ", ".join(path.name for path in paths[:_LISTED]) + more


def _words(name: str) -> list[str]:
    """Returns a name's words without its numbers and such: `c4-train.00001-of-01024` has c4 and train."""
    parts = (part for part in re.split(r"[\W_]+", name.lower()) if not _FILLER.fullmatch(part))
    return [bare if (bare := re.sub(r"(set|data)?\d*$", "", part)) in _SPLITS else part for part in parts]


def _named_alone(name: str) -> str | None:
    words = _words(name)
    return _SPLITS.get(words[0]) if len(words) == 1 else None


def _by_file_name(paths: list[Path]) -> dict[Path, str | None]:
    """A split's word counts if it is the whole name, or if another name differs from this one in that word alone.

    At the end of a name it also counts beside such files, or beside one corpus: `corpus.txt` and `a_validation.txt`.
    A title such as `the-great-train-robbery` or `dev-notes` is none of these.
    """
    words = {path: _words(uncompressed(path).stem) for path in paths}
    kin: dict[tuple[str, ...], dict[Path, str]] = defaultdict(dict)
    for path, each in words.items():
        for index in (index for index, word in enumerate(each) if word in _SPLITS):
            kin[(*each[:index], *each[index + 1 :])][path] = _SPLITS[each[index]]
    found: dict[Path, str | None] = dict.fromkeys(paths)
    for rest, named in kin.items():
        if not rest or len(set(named.values())) > 1:
            found |= named
    endings = {x: _SPLITS[each[-1]] for x, each in words.items() if not found[x] and each and each[-1] in _SPLITS}
    plain = [path for path in paths if not found[path] and path not in endings]
    one_corpus = len({tuple(words[path]) for path in plain}) <= 1
    beside = any(found.values()) or len(plain) <= 1
    return found | {path: split for path, split in endings.items() if beside or (one_corpus and split == "validation")}


def by_split(paths: list[Path]) -> Splits:
    """Sorts files by split. A folder that is named as a split decides for all the files in it."""
    absolute = {path: Path(os.path.abspath(path)) for path in paths}
    root = os.path.commonpath([path.parent for path in absolute.values()])
    found = {
        path: next(filter(None, map(_named_alone, reversed(whole.parent.relative_to(root).parts))), None)
        for path, whole in absolute.items()
    }
    found |= _by_file_name([path for path in paths if not found[path]])
    if len(set(found.values())) == 1:  # the user has chosen one split, to be taken whole
        return Splits(paths, [], [], [])
    train, validation, test, unnamed = (
        [x for x in paths if found[x] == s] for s in ("train", "validation", "test", None)
    )
    if train and (validation or test):
        return Splits(train, validation, test, unnamed)
    return Splits([path for path in paths if found[path] in ("train", None)], validation, test, [])
