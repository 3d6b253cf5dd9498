import huggingface_hub
import pytest


@pytest.fixture(autouse=True)
def _without_the_hub(monkeypatch, tmp_path):
    """A damaged name of a base or a tokenizer can look like a hub id."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub cache"))
