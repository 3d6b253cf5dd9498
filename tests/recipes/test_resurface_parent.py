import hashlib
import shutil

import pytest

from recall.kernels.linear import ordered
from recall.provenance.documents import read_document
from recall.runs import context
from tests.helpers import contents, edit_json, flip_byte, journal, random_model, report, reseal


@pytest.fixture(scope="module")
def first_stage(tmp_path_factory, tiny):
    out = tmp_path_factory.mktemp("parent") / "run"
    tiny("+experiment=resurface", f"out={out}").ok()
    return out


@pytest.fixture
def parent(first_stage, tmp_path):
    return shutil.copytree(first_stage, tmp_path / "first")


@pytest.mark.slow
def test_continuing_from_disk_equals_the_one_command(parent, finished, tiny, recall_cli, tmp_path):
    before = contents(parent)
    tiny("parent=first", "out=out").ok()
    assert report(tmp_path / "out")["arms"] == report(finished)["arms"]
    assert contents(tmp_path / "out/resurface_more/export") == contents(finished / "resurface_more/export")
    assert contents(parent) == before
    shutil.rmtree(parent)
    recall_cli("+experiment=audit", "run=out", "audit.replay=true").ok()


@pytest.mark.slow
def test_any_depth_keeps_its_ancestors_and_holds_the_rate(finished, tiny, recall_cli, tmp_path):
    tiny(f"parent={finished}", "out=third").ok()
    tiny("parent=third", "out=fourth", "stages.resurface_more.factors=[0.5,0.25]").ok()
    assert {row["lr_factor"] for row in journal(tmp_path / "third", "resurface_more")} == {0.01}
    assert journal(tmp_path / "fourth", "resurface_more")[0]["lr_factor"] == 0.5
    record = read_document(tmp_path / "fourth/resurface_more/stage.json", "stage")
    checkpoints = [
        sha
        for run in (finished, tmp_path / "third")
        for name, sha in report(run)["files"].items()
        if "/checkpoints/" in name
    ]
    assert record["lineage"]["ancestors"] == list(dict.fromkeys(checkpoints))
    assert record["totals"] == {"updates": 30, "pairs": 30, "passes": 4}
    assert list(report(tmp_path / "fourth")["arms"]) == ["s16", "quantized", "parent", "resurface_more"]
    recall_cli("+experiment=audit", "run=fourth").ok()


@pytest.mark.parametrize(
    "file",
    [
        "resurface/stage.json",
        "resurface/checkpoints/update-0000006.safetensors",
        "resurface/export/adapter.safetensors",
        "resurface/export/manifest.json",
        "calibration/tables.safetensors",
    ],
)
def test_a_changed_file_of_the_parent(parent, tiny, tmp_path, file):
    flip_byte(parent / file)
    tiny("parent=first", "out=out").refused(f"{file} has changed")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_parent_and_the_tables_can_be_pinned(parent, tiny, recall_cli, tmp_path):
    files = ("resurface/checkpoints/update-0000006.safetensors", "calibration/tables.safetensors")
    checkpoint, tables = (hashlib.sha256((parent / name).read_bytes()).hexdigest() for name in files)
    pinned = ["parent=first", f"parent.sha256={checkpoint.upper()}", f"calibration.sha256={tables}", "out=out"]
    tiny(*pinned, "parent.sha256=0123").refused(f"parent.sha256 is pinned to 0123, but it is {checkpoint}")
    tiny(*pinned, "calibration.sha256=0123").refused(f"calibration.sha256 is pinned to 0123, but it is {tables}")
    tiny(f"parent.sha256={checkpoint}").refused("parent.sha256 needs parent=DIR")
    tiny("+experiment=calibrate", f"calibration.sha256={tables}").refused("does not apply to calibrate")
    tiny(f"calibration.sha256={tables}", "calibration.tokens=9", "out=other").refused("calibration.sha256 is pinned")
    tiny(f"calibration.sha256={tables}", "state=s16", "out=dense").refused("has none")
    assert not (tmp_path / "out").exists()
    tiny(*pinned, "stages.resurface_more.updates=1").ok()
    recall_cli("+experiment=audit", "run=out").ok()
    reseal(tmp_path / "out/report.json", "report", lambda forged: forged["settings"]["parent"].update(sha256=tables))
    recall_cli("+experiment=audit", "run=out").refused("parent.sha256 is pinned")


def test_an_edited_report_and_a_run_without_an_adapter(parent, tiny):
    edit_json(parent / "report.json", gates={})
    tiny("parent=first").refused("report.json has changed")
    tiny("+experiment=calibrate", "state=sq3p25", "out=tables").ok()
    tiny("parent=tables").refused("no adapter to continue")


@pytest.mark.slow
def test_another_base_or_state_cannot_be_accepted(parent, tiny, tokenizer, tmp_path):
    random_model(seed=1).save(tmp_path / "other", tokenizer)
    tiny("parent=first", "model.source=other").refused("its own base and state: base was")
    tiny("parent=first", "state=sq3p25_wide").refused("state.int4 was 16 and is now 8")
    tiny("parent=first", "calibration.tokens=9").refused("keeps its parent's calibration")
    tiny("parent=first", "parent.allow_changed=[base]").refused("cannot accept 'base'")
    tiny("parent=first", "parent.allow_changed=[training.rat]").refused("cannot accept 'training.rat'")


@pytest.mark.slow
def test_differences_are_named_and_recorded_once_accepted(parent, tiny, corpus, recall_cli, tmp_path):
    with (shutil.copytree(corpus, tmp_path / "prose") / "11.txt").open("a") as file:
        file.write(" One more sentence.")
    changed = ["parent=first", "out=out", "data.prose=prose", "training.optimizer.rate=2e-4"]
    tiny(*changed).refused("rate was 0.0001 and is now 0.0002", "allow_changed=[data.prose,training.optimizer.rate]")
    tiny(*changed, "parent.allow_changed=[data.prose,training.optimizer.rate]").ok()
    recorded = read_document(tmp_path / "out/resurface_more/stage.json", "stage")["binding"]["parent.changed"]
    assert recorded["training.optimizer.rate"] == [1e-4, 2e-4]
    assert "data.prose.text" in recorded
    assert journal(tmp_path / "out", "resurface_more")[0]["rates"]["read"] == pytest.approx(2e-4 * 30 * 0.1)
    recall_cli("+experiment=audit", "run=out").ok()


@pytest.mark.slow
def test_changed_code_continues_only_if_it_reproduces_the_probe(parent, tiny, monkeypatch, tmp_path):
    hashes = context.code_sha256() | {"kernels": "new"}
    monkeypatch.setattr(context, "code_sha256", lambda: hashes)
    tiny("parent=first", "out=same").ok()
    recorded = read_document(tmp_path / "same/resurface_more/stage.json", "stage")["binding"]["parent.changed"]
    assert list(recorded) == ["code.kernels"]
    adapted = ordered.adapted
    monkeypatch.setattr(ordered, "adapted", lambda *inputs: adapted(*inputs) * 1.0001)
    tiny("parent=first", "out=different").refused("no longer reproduces the parent's probe output")
    assert not (tmp_path / "different/resurface_more").exists()
