"""A careless change is caught by a hash. These forgeries make every hash right again, and are still caught."""

import pytest
from safetensors.torch import load_file, save_file

from recall.provenance.documents import read_rows, write_rows
from recall.runs import inputs
from recall.training.checkpoint import Checkpoint, checkpoint_path
from tests.helpers import contents, flip_byte, report, reseal


@pytest.fixture
def audit(run, recall_cli):
    def resealed(*overrides):
        for name, kind in (
            ("manifest.json", "export"),
            ("stage.json", "stage"),
            ("scores.json", "scores"),
            ("report.json", "report"),
        ):
            for path in run.rglob(name):
                reseal(path, kind)
        return recall_cli("+experiment=audit", f"run={run}", *overrides)

    return resealed


def edit_row(path, index, **changes):
    rows = read_rows(path)
    rows[index] |= changes
    write_rows(path, rows)


def test_a_sound_run_passes_without_its_model_and_is_left_unchanged(run, audit, monkeypatch):
    monkeypatch.delattr(inputs, "load_base")
    before = contents(run)
    assert "Audit passed" in audit().ok().out
    assert contents(run) == before


def test_a_change_to_any_listed_file_is_named(run, recall_cli):
    for name in [*report(run)["files"], "report.json", "resurface/checkpoints/update-0000003.safetensors"]:
        flip_byte(run / name, -9)
        recall_cli("+experiment=audit", f"run={run}").refused(name)
        flip_byte(run / name, -9)


@pytest.mark.parametrize(
    "changes",
    [
        {"lr_factor": 0.05},
        {"case_id": "resurface-train-n2-t0-s9"},
        {"prose_start": 1},
        {"scaler_after": {"scale": 1.0, "counter": 0}},
        {"rates": {"read": 1.0}},
        {"update": 7},
    ],
)
def test_a_forged_journal(run, audit, changes):
    edit_row(run / "resurface_more/attempts.jsonl", 3, **changes)
    audit().refused(f"resurface_more/attempts.jsonl, line 4: {next(iter(changes))}")


def test_a_shortened_journal(run, audit):
    write_rows(path := run / "resurface/attempts.jsonl", read_rows(path)[:-1])
    audit().refused("the number of updates is 5, but should be 6")


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (lambda record: record["lineage"].update(ancestors=["0" * 64]), "lineage: ancestors"),
        (lambda record: record["receipts"].pop("continuation"), "no receipt that the continuation check"),
        (lambda record: record["schedule"].update(peak=0.2), "schedule: peak"),
        (lambda record: record["binding"].update(seed=3), "binding: seed"),
    ],
)
def test_a_forged_stage_record(run, audit, edit, phrase):
    reseal(run / "resurface_more/stage.json", "stage", edit)
    audit().refused(phrase)


def test_an_export_that_is_not_the_masters(run, audit):
    path = run / "resurface_more/export/adapter.safetensors"
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    tensors["layer1.g_read"][0] += 0.001
    save_file(tensors, path)
    audit().refused("the master layer1.g_read, once cast")


@pytest.mark.parametrize(
    ("file", "changes", "phrase"),
    [
        ("resurface/cases.jsonl", {"correct": True}, "line 1: correct is True"),
        ("resurface/cases.jsonl", {"prompt": "easy"}, "line 1: prompt is 'easy'"),
        ("resurface/windows.jsonl", {"nll": 1.0}, "scores.json: perplexity"),
        ("resurface/windows.jsonl", {"targets": 65}, "the number of targets"),
        ("s16_repeat/cases.jsonl", {"output": "other"}, "did not repeat"),
    ],
)
def test_forged_evidence(run, audit, file, changes, phrase):
    edit_row(run / "evaluation" / file, 0, **changes)
    audit().refused(phrase)


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (lambda r: r["arms"]["resurface"]["recall"].update(correct=6), "arms: resurface: recall: correct is 6"),
        (lambda r: r["comparisons"]["resurface_vs_quantized"].update(interval=[0.1, 0.2]), "interval"),
        (lambda r: r["gates"]["resurface_vs_quantized"].update(passed=True), "passed is True"),
    ],
)
def test_a_forged_report(run, audit, edit, phrase):
    reseal(run / "report.json", "report", edit)
    audit().refused(phrase)


def test_replay_passes_and_sees_what_no_file_can_show(run, audit):
    assert "updates 6 to 8 replayed bit for bit" in audit("audit.replay=true").ok().out
    checkpoint = Checkpoint.read(path := checkpoint_path(run / "resurface_more", 8))
    checkpoint.tensors["optimizer/layer0.V_read/exp_avg"] *= 1.001
    checkpoint.write(path)
    audit().ok()
    audit("audit.replay=true").refused("replay: optimizer/layer0.V_read/exp_avg")
    edit_row(run / "resurface_more/attempts.jsonl", 7, grad_norm=0.5)
    audit("audit.replay=true").refused("line 8: grad_norm was 0.5")
