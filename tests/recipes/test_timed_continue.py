import math

import numpy as np
import pytest

import recall
from recall.provenance.documents import read_rows, write_rows
from recall.recipes.pretrain.module import Pretraining
from recall.training.checkpoint import Checkpoint, checkpoint_path
from tests.helpers import TINY_PRETRAIN, TINY_TIMED, flip_byte, journal, record, report, reseal

NAME = "timed_continue"


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, tiny):
    out = tmp_path_factory.mktemp("parent") / "run"
    tiny(*TINY_PRETRAIN, "pretrain.precision=fp16", f"out={out}").ok()
    return out


@pytest.fixture
def timed(tiny, pretrained, clock):
    def run(*overrides):
        clock.updates = 0
        return tiny(*TINY_TIMED, f"parent={pretrained}", "out=out", *overrides)

    return run


@pytest.fixture
def overflowing(monkeypatch):
    updates, losses = set(), Pretraining.losses

    def poisoned(self, batch):
        for loss in losses(self, batch):
            yield loss._replace(total=loss.total * (math.inf if self.progress.updates in updates else 1))

    monkeypatch.setattr(Pretraining, "losses", poisoned)
    return updates


def test_the_length_is_fixed_once_from_the_median_and_the_cosine_completes(timed, clock, recall_cli, tmp_path):
    clock.lap = lambda update: [3, 2, 2, 0.5, 0.5][update] if update < 5 else 0.25
    timed("checkpoint.keep=all").ok()
    # 8 seconds have gone and 2 are reserved: 10 / 0.5 / 1.25 more updates. That it then sped up changes nothing.
    fall = [0.02 + 0.48 * (1 + math.cos(math.pi * (u - 3) / (21 - 3))) / 2 for u in range(6, 22)]
    assert [row["lr_factor"] for row in journal(tmp_path / "out", NAME)] == pytest.approx(
        [1 / 6, 1 / 3, 0.5, 0.5, 0.5, *fall]
    )
    assert report(tmp_path / "out")["summary"]["schedule_finished"]
    assert (
        Checkpoint.read(checkpoint_path(tmp_path / "out" / NAME, 5)).record["notes"]["replanned"]["schedule"]["updates"]
        == 21
    )
    recall.load(tmp_path / "out" / NAME / "export")
    rows = read_rows(path := tmp_path / "out" / NAME / "attempts.jsonl")
    write_rows(path, [*rows[:2], rows[2] | {"windows": [0, 0]}, *rows[3:]])
    reseal(path.parent / "stage.json", "stage")
    reseal(tmp_path / "out/report.json", "report")
    recall_cli("+experiment=audit", "run=out").refused("line 3: windows")


def test_a_run_that_slows_down_ends_in_time_and_says_so(timed, clock, recall_cli, tmp_path):
    clock.lap = lambda update: 1 if update < 5 else 2
    timed().ok()
    found = report(tmp_path / "out")["summary"]
    assert (found["length"], found["updates"], found["schedule_finished"]) == (15, 12, False)
    recall_cli("+experiment=audit", "run=out", "audit.replay=true").ok()


def test_the_data_caps_the_length(timed, tmp_path):
    np.arange(15 * 33, dtype="<u2").tofile(tmp_path / "windows.bin")
    timed("timed_continue.train=windows.bin").ok()
    assert report(tmp_path / "out")["summary"]["length"] == 7
    assert len({window for row in journal(tmp_path / "out", NAME) for window in row["windows"]}) == 14


def test_lineage_across_two_continuations_a_skip_an_abort_and_a_resume(
    timed, pretrained, overflowing, recall_cli, tmp_path
):
    first = record(pretrained, "pretrain")["totals"]
    overflowing |= {2}
    timed("out=second").ok()
    rows = journal(tmp_path / "second", NAME)
    assert rows[0]["scaler_before"] == journal(pretrained, "pretrain")[-1]["scaler_after"]
    assert [(row["update"], row["overflow"]) for row in rows[1:4]] == [(1, False), (2, True), (3, False)]
    assert rows[3]["scaler_before"]["scale"] == rows[2]["scaler_before"]["scale"] / 2
    overflowing |= {6, 7, 8}
    timed("parent=second", "max_skips=3").refused("not finite in 3 batches in a row")
    assert checkpoint_path(tmp_path / "out" / NAME, 9).exists()
    assert not (tmp_path / "out" / NAME / "export").exists()
    timed("parent=second", "max_skips=3", "resume=true").ok()
    totals = {"updates": 8 + 30, "applied": first["applied"] + 30 - 5, "targets": first["targets"] + 30 * 2 * 32}
    assert record(tmp_path / "out", NAME)["totals"] == totals
    assert len(record(tmp_path / "out", NAME)["lineage"]["ancestors"]) == 2
    windows = [
        window for run in ("second", "out") for row in journal(tmp_path / run, NAME) for window in row["windows"]
    ]
    assert len(set(windows)) == 60
    flip_byte(checkpoint_path(tmp_path / "second" / NAME, 15))
    timed("parent=second", "out=third").refused("has changed")
    recall_cli("+experiment=audit", "run=out").ok()


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("timed_continue.warmup=15", "only 15 updates of 1.00 s fit before the deadline, and the warm-up takes 15"),
        ("timed_continue.reserve=21", "has passed already"),
        ("timed_continue.microbatch=4", "does not divide over 1 rank(s) and microbatches of 4"),
        ("timed_continue.max_updates=5", "do not outlast"),
        ("timed_continue.parent_sha256=0123", "parent_sha256 is pinned to 0123"),
        ("timed_continue.parent_bytes=1", "parent_bytes is pinned to 1"),
        ("model.source=bundled", "come from the parent"),
    ],
)
def test_refusals(timed, override, phrase):
    timed(override).refused(phrase)


def test_the_printed_command_continues_with_its_pins(timed, finished):
    pins = timed().ok().out.split("Continue with: ")[1].split()
    timed(*pins, "out=next").ok()
    timed(f"parent={finished}", "out=other").refused("continues pretrain or itself")
