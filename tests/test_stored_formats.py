"""Files that earlier releases wrote. Each folder of `fixtures/` is a tiny base and a main job on it."""

import shutil

import pytest
import torch

import recall
from recall.provenance.documents import VERSIONS, read_rows
from recall.training.checkpoint import Checkpoint, saved_checkpoints
from tests.helpers import ROOT, report

FIXTURES = sorted((ROOT / "tests/fixtures").iterdir())


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_every_format_version_has_a_fixture():
    data = b"".join(path.read_bytes() for folder in FIXTURES for path in folder.rglob("*") if path.is_file())
    data = data.replace(b"\\n", b"\n").replace(b"\\", b"")  # a checkpoint's document is a string within JSON
    for kind, newest in VERSIONS.items():
        for version in range(1, newest + 1):
            assert f'"format": "recall.{kind}",\n "format_version": {version},'.encode() in data


def test_the_run_passes_its_audit(stored, recall_cli):
    recall_cli("+experiment=audit", f"run={stored / 'run'}").ok()


def test_checkpoints_open_whole(stored):
    checkpoint = Checkpoint.read(saved_checkpoints(stored / "run/resurface_more")[-1])
    assert checkpoint.record["totals"] == {"updates": 4, "pairs": 4, "passes": 2}
    assert torch.equal(checkpoint.tensors["optimizer/layer0.V_read/step"], torch.tensor(4.0))


def test_exports_and_calibrations_give_what_they_gave(stored, recall_cli, tmp_path):
    rows = read_rows(stored / "run/evaluation/resurface_more/cases.jsonl")
    model = recall.load(stored / "run/resurface_more/export", base=stored / "base")
    assert model.generate([row["prompt"] for row in rows], 3) == [row["output"] for row in rows]
    places = [f"run={stored / 'run'}", f"model.source={stored / 'base'}", f"data.prose={stored / 'prose.txt'}"]
    sizes = ["evaluation.window=64", "evaluation.windows=1", "evaluation.samples=1", "data.cases.confirm.records=[2]"]
    recall_cli("+experiment=evaluate", *places, *sizes, "out=out").ok()
    for name, arm in report(stored / "run")["arms"].items():
        assert report(tmp_path / "out")["arms"][name]["perplexity"] == pytest.approx(arm["perplexity"], rel=1e-4)
