"""A head's tiers: what it keeps of each row, and the bytes that this takes. Every format comes down to these.

A head's tiers are (count, width) pairs in coordinate order. The coordinates after the last tier are dropped.
"""

from itertools import groupby
from typing import Any, NamedTuple

from recall.errors import InputError

MAX_TIERS = 8
FLOAT_WIDTH = 16  # a tier of this width or more holds floats, and has no scale
WIDTHS = (2, 3, 4, 5, 6, 7, 8, FLOAT_WIDTH)

Head = tuple[tuple[int, int], ...]
Heads = tuple[Head, ...]


class Run(NamedTuple):
    """Neighbouring heads with the same tiers, which are counted in one go."""

    indices: slice
    length: int
    head: Head


def runs(heads: Heads) -> list[Run]:
    found = []
    start = 0
    for head, alike in groupby(heads):
        length = len(list(alike))
        found.append(Run(slice(start, start + length), length, head))
        start += length
    return found


def largest_code(width: int) -> int:
    return 2 ** (width - 1) - 1


def live_count(head: Head) -> int:
    """Returns how many coordinates the head carries."""
    return sum(count for count, _ in head)


def spans(head: Head) -> list[tuple[slice, int]]:
    """Returns the coordinates and the width of each tier."""
    found = []
    start = 0
    for count, width in head:
        found.append((slice(start, start + count), width))
        start += count
    return found


def code_bits(head: Head) -> int:
    return sum(count * width for count, width in head if width < FLOAT_WIDTH)


def code_bytes(head: Head) -> int:
    """Returns the length of a row's bit stream, which is padded to a whole byte."""
    return (code_bits(head) + 7) // 8


def is_bytewise(head: Head) -> bool:
    """Returns whether each tier of codes starts on a byte and fills its bytes with one code or two.

    The INT8 and INT4 tiers do. A kernel can then take their bytes one by one, which is quicker.
    """
    bit = 0
    for count, width in head:
        if width < FLOAT_WIDTH:
            if bit % 8 or width not in (4, 8):
                return False
            bit += count * width
    return True


def float_count(head: Head) -> int:
    """Returns how many floats a row holds: a scale for each tier of codes, and the values of the others."""
    return sum(1 if width < FLOAT_WIDTH else count for count, width in head)


def head_row_bytes(head: Head) -> int:
    """Returns the bytes of one row whose floats are FP16. A head has P rows."""
    return code_bytes(head) + 2 * float_count(head)


def checked_heads(heads: Any, size: int) -> Heads:
    """Returns `heads` as tuples, once each is found to fit a row of `size` coordinates. Lists are accepted."""
    if not isinstance(heads, list | tuple):
        raise InputError(f"heads must list the tiers of each head, not {heads!r}")
    return tuple(_checked_head(head, size, f"head {index}") for index, head in enumerate(heads))


def _checked_head(head: Any, size: int, name: str) -> Head:
    if not isinstance(head, list | tuple) or not all(map(_is_pair, head)):
        raise InputError(f"the tiers of {name} must be (count, width) pairs of whole numbers; got {head!r}")
    if len(head) > MAX_TIERS:
        raise InputError(f"{name} has {len(head)} tiers, and at most {MAX_TIERS} are allowed")
    for count, width in head:
        if width not in WIDTHS:
            raise InputError(f"{name} has a tier of width {width}; a width is from 2 to 8 bits, or {FLOAT_WIDTH}")
        if count < 1:
            raise InputError(f"{name} has a tier of {count} coordinates; leave an empty tier out")
    checked = tuple((count, width) for count, width in head)
    if live_count(checked) > size:
        raise InputError(f"the tiers of {name} hold {live_count(checked)} coordinates, but the state has N={size}")
    return checked


def _is_pair(tier: Any) -> bool:
    return isinstance(tier, list | tuple) and len(tier) == 2 and all(type(x) is int for x in tier)
