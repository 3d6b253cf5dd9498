import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import recall
from recall.models import speculation
from recall.models.conventions import Conventions
from recall.models.generation import Sampling, generate_ids
from recall.models.lora import Confidence
from recall.models.tokenizer import JsonTokenizer
from recall.models.variant import Variant
from recall.provenance.documents import read_rows
from recall.recipes.drafter import admission
from recall.recipes.drafter import module as drafting
from recall.recipes.pretrain.vocabulary import train_tokenizer
from recall.runs import context
from recall.state.formats import S16, StateFormat
from tests.helpers import GEOMETRY, TINY_DRAFTER, journal, prose, random_ids, random_model, record, report, reseal


@pytest.fixture(scope="module")
def draft(tiny, fluent, base_folder):
    """A random base learns to draft for a fluent one."""
    return lambda *more: tiny(*TINY_DRAFTER, f"model.source={fluent}", f"drafter.model={base_folder}", *more)


@pytest.fixture(scope="module")
def pilot(tmp_path_factory, draft):
    out = tmp_path_factory.mktemp("pilot") / "run"
    draft("drafter.training.rate=0.003", "drafter.pilot=true", f"out={out}").ok()
    return out


def test_distillation_raises_acceptance_and_the_text_stays_the_teachers(draft, fluent, other_base, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"{n} ban\n" for n in range(100, 140)))
    options = ["model=other", "prompts=prompts.txt", "teacher.temperature=0", "epochs=12", "trial.prompts=4"]
    options += [
        "training.loss=ace",
        "training.rate=0.02",
        "training.rank=32",
        "training.batch=9",
        "trial.least_confidence=0.999",
    ]
    draft(*(f"drafter.{x}" for x in options), "state=s16", "out=out").ok()
    found = report(tmp_path / "out")["summary"]
    assert found["accepted_after"] > found["accepted_before"]
    assert found["accepted_gated"] < found["accepted_after"]
    assert found["held_out_squared_error"] < found["held_out_squared_error_before"]
    teacher, drafter = recall.load(fluent), recall.load(tmp_path / "out/confidence/export")
    prompts = ["109 ban", "119 ban", "129 ban", "139 ban"]
    texts = [row["text"] for row in read_rows(tmp_path / "out/speculation.jsonl")]
    assert teacher.generate(prompts, 7, draft=drafter) == teacher.generate(prompts, 7) == texts
    with pytest.raises(recall.RecallError, match="is greedy"):
        teacher.generate(prompts, draft=drafter, temperature=1)


@pytest.mark.parametrize("seed", range(4))
def test_speculation_is_greedy_decoding_whatever_the_drafter(base, seed):
    prompt, teacher = random_ids(1, 1 + 3 * seed, seed)[0].tolist(), (base, Variant(S16))
    (wanted,) = generate_ids(*teacher, [prompt], 18, Sampling())
    assert speculation.speculate(teacher, teacher, prompt, 18) == (wanted, [5, 5, 5])
    poor = (base, Variant(StateFormat(0, 2, 30, exact_prompt=True), confidence=Confidence(GEOMETRY)))
    assert speculation.speculate(teacher, poor, prompt, 18, 1 + seed).tokens == wanted
    assert speculation.speculate(teacher, poor, prompt, 18, least_confidence=1.0) == (wanted, [0] * 18)
    ending = (base.following(Conventions(eos=(wanted[8],))), Variant(S16))
    assert speculation.speculate(ending, teacher, prompt, 18).tokens == wanted[: wanted.index(wanted[8])]


def test_speculation_that_is_not_the_teachers_text_fails_the_run(draft, monkeypatch):
    monkeypatch.setattr(speculation._Reader, "picks", lambda self, guessed: [*guessed, 1])
    draft("drafter.model=null").refused("is not the teacher's greedy text")


def test_positions_are_weighted_within_each_block(draft, monkeypatch, tmp_path):
    def numbered(hidden, *_):
        return 0 * hidden.sum(1) + torch.arange(len(hidden)) % 5

    monkeypatch.setattr(drafting, "bucket_losses", numbered)
    draft("drafter.model=null", "out=out").ok()
    expected = (0.8 + 2 * 0.65 + 3 * 0.5 + 4 * 0.4) / (1 + 0.8 + 0.65 + 0.5 + 0.4)
    assert journal(tmp_path / "out", "drafter")[0]["losses"]["kl"] == pytest.approx(expected)


def test_a_batch_without_labels_is_skipped_and_a_stage_with_none_fails(draft, recall_cli, tmp_path):
    (tmp_path / "plan.txt").write_text("".join(f"{n}\n" for n in range(1, 9)))
    draft("drafter.model=null", "drafter.teacher.top_share=0.3", "drafter.plan=plan.txt", "out=out").ok()
    rows, progress = journal(tmp_path / "out", "confidence"), record(tmp_path / "out", "confidence")["progress"]
    assert 0 < progress["skipped"] == sum(row["losses"] == {} for row in rows) < 8
    assert not any(row["overflow"] for row in rows)
    assert [row["examples"] for row in journal(tmp_path / "out", "drafter")] == [row["examples"] for row in rows] * 2
    recall_cli("+experiment=audit", "run=out", "audit.replay=true").ok()
    draft("drafter.teacher.top_share=0").refused("none has a label")


def test_a_formal_run_inherits_from_its_pilot_and_can_start_from_an_adapter(draft, pilot, tmp_path):
    draft(f"drafter.receipts={pilot}", f"drafter.start={pilot}/drafter/export", "drafter.epochs=8", "out=out").ok()
    found = report(tmp_path / "out")
    assert found["settings"]["drafter"]["training"]["rate"] == 0.003
    assert found["checks"]["admission.pilot"] == report(pilot)["checks"]["admission.pilot"]
    assert found["summary"]["held_out_loss_before"] == report(pilot)["summary"]["held_out_loss"]
    draft(f"drafter.start={pilot}/drafter/export", "drafter.training.rank=8").refused("has rank 4")
    draft(f"drafter.start={pilot}/calibration").refused("has no LoRA")


def test_a_missing_or_foreign_receipt_is_refused(draft, pilot, finished, other_base, monkeypatch, tmp_path):
    formal = [f"drafter.receipts={pilot}"]
    draft("drafter.require=[parity]").refused("receipts are required (parity)")
    draft(f"drafter.receipts={finished}").refused("no drafter's receipts")
    draft(*formal, "drafter.training.rate=0.1").refused("inherits its pilot's settings", "rate was 0.003")
    draft(*formal, "drafter.model=other").refused("another base, data or code: base was")
    draft(*formal, "drafter.prose=7").refused("prompts was")
    draft(*formal, "state=int4").refused("state.int4 was 16")
    shutil.copytree(pilot, "copy")
    for edit, phrase in (
        (lambda r: r["checks"]["admission.data"].update(binding="0"), "admission.data check passed under another"),
        (lambda r: r["checks"].pop("admission.parity"), "no receipt that the admission.parity"),
    ):
        reseal(tmp_path / "copy/report.json", "report", edit)
        draft("drafter.receipts=copy").refused(phrase)
    hashes = context.code_sha256() | {"kernels": "new"}
    monkeypatch.setattr(context, "code_sha256", lambda: hashes)
    draft(*formal).refused("code.kernels was")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("name", "damage", "phrase"),
    [
        ("tail", lambda x: x + 0.001, "row 0, position 0 sums to 1.001"),
        ("ids", lambda x: x.flip(-1), "away from the teacher's"),
    ],
)
def test_wrong_stored_targets_are_caught(draft, pilot, tmp_path, name, damage, phrase):
    folder = shutil.copytree(pilot, tmp_path / "copy") / "targets"
    draft("drafter.targets=copy", "drafter.teacher.seed=1").refused("recorded for something else", "teacher.seed was 0")
    path = folder / "part-00000.safetensors"
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    save_file(tensors | {name: damage(tensors[name])}, path)
    draft("drafter.targets=copy").refused("has changed")
    reseal(folder / "targets.json", "targets")
    draft("drafter.targets=copy").refused(phrase)


def test_parity_and_the_pilot_can_fail(draft, monkeypatch):
    draft("drafter.pilot=true", "drafter.model=null", "state=s16", "drafter.training.rate=0.1").refused(
        "pilot: the held-out loss went from"
    )
    monkeypatch.setattr(admission, "drafted", lambda *args: -drafting.drafted(*args))
    draft().refused("parity: on prompt 0")


def test_another_tokenizer_is_refused(draft, tmp_path):
    random_model().save(tmp_path / "other", JsonTokenizer(train_tokenizer([prose(5)], 1300).to_str()))
    draft("drafter.model=other").refused("has another tokenizer")
