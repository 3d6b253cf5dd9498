import pytest
import torch

from recall.errors import InputError
from tests.damage import harness


def greedy():
    try:
        torch.empty(2 * harness.MOST_BYTES, dtype=torch.uint8)
    except RuntimeError as error:
        raise InputError("a message does not excuse it") from error


def endless():
    while True:
        pass


@pytest.mark.parametrize(
    ("fault", "name"),
    [(lambda: {}[0], "KeyError"), (greedy, "a large allocation"), (endless, "Hang"), (list, "another value")],
)
def test_the_harness_sees_each_kind_of_fault(fault, name, tmp_path, monkeypatch):
    if fault is endless:
        monkeypatch.setattr(harness, "MOST_SECONDS", 0.05)
    (tmp_path / "whole").mkdir()
    (tmp_path / "whole/file").write_bytes(whole := b"some bytes")

    def read(folder):
        return whole if (folder / "file").read_bytes() == whole else fault()

    with pytest.raises(AssertionError, match=name):
        harness.survives(tmp_path / "whole", "file", harness.raw, read, 1, exact=True)
