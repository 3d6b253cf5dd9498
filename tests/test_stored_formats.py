"""Files that earlier releases wrote. Each folder of `fixtures/` is a tiny base, a main job on it, and other runs."""

import shutil

import pytest
import torch
import transformers

import recall
from recall.callbacks.plugin_states import load_states
from recall.data.corpus import read_corpus
from recall.data.examples import Examples
from recall.data.windows import tokenize
from recall.evaluation.likelihood import Score, batches, score_rows
from recall.models.gpt.model import read_gpt
from recall.models.variant import EXACT
from recall.provenance.documents import VERSIONS, read_rows
from recall.recipes.drafter.targets import Targets
from recall.runs.validation import validation_windows
from recall.training.checkpoint import Checkpoint, saved_checkpoints
from tests.helpers import ROOT, random_ids, relative_error, report
from tests.plugins import Counting

FIXTURES = sorted((ROOT / "tests/fixtures").glob("version-*"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_every_format_version_has_a_fixture():
    data = b"".join(path.read_bytes() for folder in FIXTURES for path in folder.rglob("*") if path.is_file())
    data = data.replace(b"\\n", b"\n").replace(b"\\", b"")  # a checkpoint's document is a string within JSON
    for kind, newest in VERSIONS.items():
        for version in range(1, newest + 1):
            assert f'"format": "recall.{kind}",\n "format_version": {version},'.encode() in data


def test_every_run_passes_its_audit(stored, recall_cli):
    for path in (stored / "run/report.json", *stored.glob("others/*/report.json")):
        recall_cli("+experiment=audit", f"run={path.parent}").ok()


def test_a_drafter_and_a_gpt_give_what_they_gave():
    stored = ROOT / "tests/fixtures/version-2"
    teacher, run = recall.load(stored / "base"), stored / "others/drafter"
    drafter = recall.load(run / "confidence/export", base=stored / "base")
    assert teacher.generate(["ban"], 6, draft=drafter) == teacher.generate(["ban"], 6)
    assert Targets(run / "targets", Examples([([1], [])] * 4)).read([3])[1].ids.shape == (1, 5, 20)
    model, tokenizer = read_gpt(stored / "others/gpt/pretrain/export")
    held = tokenize(read_corpus(str(stored / "prose.txt")).evaluation, tokenizer)
    loss = Score.of(score_rows(model, EXACT, 64, x) for x in batches(validation_windows(held, 64, 16, 16))).loss
    assert loss == pytest.approx(report(stored / "others/gpt")["summary"]["validation_loss"], rel=1e-5)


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


def test_a_hybrids_export_and_a_callbacks_state_give_what_they_gave():
    stored = ROOT / "tests/fixtures/version-3"
    run, counting = stored / "others/hybrid", Counting()
    rows = read_rows(run / "evaluation/resurface/cases.jsonl")
    model = recall.load(run / "resurface/export", base=stored / "hybrid")
    assert model.generate([row["prompt"] for row in rows], 3) == [row["output"] for row in rows]
    stock = recall.wrap(transformers.AutoModelForCausalLM.from_pretrained(stored / "hybrid"), run / "resurface/export")
    assert torch.equal(stock(ids := random_ids(1, 9)).logits, model.logits(ids))
    load_states(stored / "run/resurface/checkpoints/update-0000002.callbacks.json", {"callbacks.count": counting})
    assert counting.state == {"seen": 2, 1: (float("inf"), [None])}


@pytest.mark.parametrize(
    ("base", "export"), [("base", "run/resurface_more/export"), ("hybrid", "others/hybrid/resurface/export")]
)
def test_a_saved_cache_carries_on_as_an_unbroken_run_does(base, export):
    stored, ids = ROOT / "tests/fixtures/version-3", [list(range(300, 312))]
    model = recall.load(stored / export, base=stored / base)
    cache, unbroken = model.load_cache(stored / f"caches/{base}.safetensors"), model.prefill(ids[0][:9])
    assert cache.trails == unbroken.trails
    # Another processor sums in another order than the one that wrote the file, which can move a code by one.
    # Without the prefix the logits differ by 0.48 or more.
    assert relative_error(model.logits([ids[0][9:]], cache), model.logits([ids[0][9:]], unbroken)) < 0.05
