"""Jobs on a causal model that has no recurrent state."""

import pytest

import recall
from recall.models.wrapped import loader
from tests.helpers import TINY_REPLAY, report
from tests.models.wrapped.causal import POSITIONS, save

NAME = "replay_finetune"


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory, tokenizer):
    return save("gpt2", tmp_path_factory.mktemp("gpt2"), tokenizer)


@pytest.fixture
def tune(tiny, gpt2):
    return lambda *more: tiny(*TINY_REPLAY, f"model.source={gpt2}", f"{NAME}.epochs=2", *more)


def test_all_weights_are_tuned_and_audited(tune, recall_cli, tmp_path):
    tune("out=run").ok()
    recall_cli("+experiment=audit", "run=run", "audit.replay=true").ok()
    assert report(tmp_path / "run")["settings"][NAME]["max_tokens"] == POSITIONS
    assert len(recall.load(f"run/{NAME}/export").generate(["ban"], 2)) == 1


def test_defaults_shrink_to_the_limit_and_a_dry_run_needs_no_override(recall_cli, gpt2, corpus):
    assert "256 positions" in recall_cli("+experiment=generate", f"model.source={gpt2}", "dry_run=true").ok().out
    recall_cli("+experiment=generate", f"model.source={gpt2}", "prompt=ban").ok()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["state=sq3p25"], "state=sq3p25 packs a recurrent state, but"),
        (["state=sq3p25", "dry_run=true"], "state=sq3p25 packs a recurrent state, but"),
        (["data.window=257"], "data.window=257 is beyond the model's limit of 256 positions"),
        ([f"{NAME}.language.window=300"], "language.window=300 is beyond"),
        (["+experiment=calibrate"], "calibrate works on a recurrent state, but"),
        (["+experiment=resurface", "dry_run=true"], "the jobs that take any causal model are replay_finetune"),
    ],
)
def test_what_the_model_cannot_do_is_refused_before_its_weights_are_read(tune, options, phrase, monkeypatch):
    monkeypatch.delattr(loader.HybridLayout, "read")
    tune(*options).refused(phrase)
