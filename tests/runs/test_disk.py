"""What `dry_run=true` says of the disk, against real runs."""

import re

import pytest

from recall.runs.disk import StageDisk
from tests.helpers import TINY_GPT, TINY_REPLAY

OPTIONS = ["pretrain.validation.ema=0.5", "pretrain.loss.next_but_one.weight=0.5", "pretrain.gpt.width=64"]


def planned(result):
    size, unit = re.search(r"Estimated disk: ([\d,.]+) (\w)iB when finished", result.ok().out).groups()
    return float(size.replace(",", "")) * 1024 ** (1 + "KMG".index(unit))


def taken(run):
    return sum(path.lstat().st_size for path in run.rglob("*") if path.is_file())


def test_saves_by_count_by_epoch_and_at_the_end_are_counted_once():
    for updates, every, epoch in ((8, 3, None), (9, 3, None), (12, 4, 6), (13, 768, 12), (2, 768, None)):
        due = [n for n in range(1, updates + 1) if n % every == 0 or n == updates or (epoch and n % epoch == 0)]
        assert StageDisk("", updates, 0, 0, epoch=epoch).saves(every) == len(due)


@pytest.mark.parametrize("job", [[*TINY_GPT, *OPTIONS], [*TINY_REPLAY, "checkpoint.keep=3"]], ids=["gpt", "tuning"])
def test_a_whole_model_takes_what_was_planned(job, tiny, tmp_path):
    plan = planned(tiny(*job, "out=out", "dry_run=true"))
    assert not (tmp_path / "out").exists()
    tiny(*job, "out=out").ok()
    assert plan == pytest.approx(taken(tmp_path / "out"), rel=0.05)


def test_an_adapters_plan_is_near_although_its_files_are_mostly_documents(finished, tiny):
    assert planned(tiny("dry_run=true")) == pytest.approx(taken(finished), rel=0.15)
