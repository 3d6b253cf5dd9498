"""Finding and reading users' text files."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from recall.errors import InputError

MAX_BYTES = 2**36
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that did not decode
_SUFFIXES = (".txt", ".md", ".text", ".raw", ".tokens")


def find_files(pattern: str, suffixes: tuple[str, ...] = _SUFFIXES, limited: bool = True) -> list[Path]:
    """Returns a file itself, the matches of a glob, or a folder's unhidden files that have one of `suffixes`."""
    path = Path(pattern).expanduser()
    if pattern and path.is_dir():
        inside = glob.glob("**/*", root_dir=path, recursive=True)
        found = [path / name for name in inside if name.lower().endswith(suffixes)]
    else:
        found = [path] if path.exists() else [Path(name) for name in glob.glob(str(path), recursive=True)]
    files = sorted((file for file in found if file.is_file()), key=lambda file: (str(file).lower(), file))
    if not files:
        raise InputError(f"{pattern!r} names no file (a folder is searched for {', '.join(suffixes)})")
    if limited and (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise InputError(f"{pattern} holds {size:,} bytes, past the limit of {MAX_BYTES:,}; give a part of it")
    return files


def read_lines(path: Path, longest: int = -1) -> Iterator[str]:
    """UTF-8, with or without a BOM, and with any line ending. Each line keeps its end, as a line feed.

    One of more than `longest` characters comes in pieces.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is past the limit of {MAX_BYTES:,} bytes")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            number = 1
            while line := file.readline(longest):
                if found := _NOT_TEXT.search(line):
                    cause = "holds NUL characters, so it " * (found[0] == "\0")
                    raise InputError(f"{path} {cause}is not UTF-8 text (line {number}); save it as UTF-8")
                yield line
                number += line.endswith("\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
