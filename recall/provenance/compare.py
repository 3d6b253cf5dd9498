"""Comparing what a run stored with what an audit rebuilt."""

import math
from typing import Any

from recall.errors import ProofError

_LIBM = 1e-14  # cos and exp may differ in the last bits between the run's machine and the auditor's


def require_same(place: str, stored: Any, rebuilt: Any) -> None:
    if isinstance(stored, dict) and isinstance(rebuilt, dict):
        for key in {**rebuilt, **stored}:
            require_same(f"{place}: {key}", stored.get(key), rebuilt.get(key))
    elif isinstance(stored, list) and isinstance(rebuilt, list | tuple) and len(stored) == len(rebuilt):
        for each in zip(stored, rebuilt, strict=True):
            require_same(place, *each)
    elif stored != rebuilt and not (
        isinstance(stored, float) and isinstance(rebuilt, float) and math.isclose(stored, rebuilt, rel_tol=_LIBM)
    ):
        raise ProofError(f"{place} is {stored!r:.200}, but should be {rebuilt!r:.200}")


def require_part(place: str, stored: dict[str, Any], rebuilt: dict[str, Any]) -> None:
    """Compares as `require_same` does, but only the keys that `rebuilt` has."""
    require_same(place, {key: stored.get(key) for key in rebuilt}, rebuilt)
