import csv
import hashlib
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import recall
from recall.data import text_files
from recall.data.corpus import read_corpus
from recall.data.examples import Example, Rows
from recall.data.windows import tokenize
from recall.evaluation.likelihood import score_rows
from recall.models.tokenizer import open_tokenizer
from recall.models.variant import EXACT
from recall.reports.sweep import SweepJob, summarize
from recall.training.checkpoint import Checkpoint, checkpoint_path
from recall.training.whole_model import WholeModelModule
from tests.helpers import (
    TINY_GPT,
    TINY_PRETRAIN,
    journal,
    last_checkpoint,
    prose,
    random_ids,
    record,
    relative_error,
    report,
    weights,
    write_shard,
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    """A run for each set of `pretrain.` options, made once."""
    runs = {}

    def run(*options, model=TINY_PRETRAIN):
        if (key := (*model, *options)) not in runs:
            runs[key] = tmp_path_factory.mktemp("pretrain") / "run"
            saving = ["checkpoint.every=1", "checkpoint.keep=all"]
            tiny(*model, *(f"pretrain.{x}" for x in options), f"out={runs[key]}", *saving).ok()
        return runs[key]

    return run


def losses(run, name="total"):
    return [row["losses"].get(name) for row in journal(run, "pretrain")]


def measured(run, name):
    return {row["update"]: row[name] for row in record(run, "pretrain")["notes"]["measurements"] if name in row}


@pytest.mark.parametrize("model", [TINY_PRETRAIN, TINY_GPT], ids=["mamba", "gpt"])
def test_options_that_are_off_or_only_look_change_no_bit(trained, model):
    idle = [
        *("loss.shaping.start=0", "loss.next_but_one.chunk=3", "adam.bias_rate=1", "adam.matrix_decay=1"),
        *("muon.hand_over=8", "validation.every=1", "validation.stride=5", "validation.ema=0.9"),
        *(["muon.diagnose=[2,5]", "gpt.swiglu=false"] if model is TINY_GPT else []),
    ]
    plain, run = trained(model=model), trained(*idle, model=model)
    assert losses(run) == losses(plain)
    assert torch.equal(weights(run, "pretrain"), weights(plain, "pretrain"))
    assert list(measured(run, "qkv_cosine")) == [2, 5] * (model is TINY_GPT)
    assert list(measured(plain, "validation_loss")) == [0, 4, 8]
    assert (
        measured(run, "sliding_loss")[8] != measured(run, "validation_loss")[8] == measured(plain, "validation_loss")[8]
    )


@pytest.mark.parametrize(
    ("option", "first_changed"),
    [
        ("optimizer=adamw", 1),
        ("muon.hand_over=3", 4),
        ("muon.split_qkv=joint", 1),
        ("muon.split_qkv=0.5", 1),
        ("gpt.convolution=true", 1),
        ("loss.z=0.1", 1),
        ("loss.shaping.enabled=true", 3),  # update 2 is the first past 15%
        ("loss.next_but_one.weight=1", 1),
    ],
)
def test_an_option_starts_from_the_same_weights_and_acts_when_it_should(trained, option, first_changed):
    ours, plain = (losses(trained(*options, model=TINY_GPT), "prose_ce") for options in ([option], []))
    assert ours[:first_changed] == plain[:first_changed]
    assert ours[first_changed] != plain[first_changed]


def test_next_but_one_fades_rotates_and_is_not_exported(trained, monkeypatch):
    seen, original = [], WholeModelModule.cross_entropy

    def watched(self, name, weight, hidden, targets, *rest):
        seen.append((name, targets.tolist()))
        return original(self, name, weight, hidden, targets, *rest)

    monkeypatch.setattr(WholeModelModule, "cross_entropy", watched)
    run = trained("loss.next_but_one.weight=0.6", "loss.next_but_one.chunk=12")
    rows = [row["losses"] for row in journal(run, "pretrain")]
    extra = [(x["total"] - 0.3 * x["prose_ce"] - x["answer_ce"]) / 0.3 / x["next_but_one"] for x in rows[:6]]
    assert extra == pytest.approx([0.6, 0.5, 0.4, 0.3, 0.2, 0.1], abs=1e-4)
    assert "next_but_one" not in rows[6]
    pairs = [(seen[i - 1][1], targets) for i, (name, targets) in enumerate(seen) if name == "next_but_one"][1:]
    for (following, targets), start in zip(pairs, [0, 12, 24] * 2, strict=True):
        assert targets == following[start + 1 : start + 13]
    assert any(name.startswith("auxiliary") for name in last_checkpoint(run, "pretrain").masters)
    recall.load(run / "pretrain/export")


def test_a_unigram_bias_is_fixed_or_trained_and_serves_the_main_job(trained, tiny, corpus, tmp_path):
    fixed, moving = (trained(f"loss.unigram_bias={kind}") / "pretrain" for kind in ("fixed", "trained"))
    tokenizer = open_tokenizer(fixed / "export/tokenizer.json")
    counts = tokenize(read_corpus(str(corpus)).train, tokenizer)[:].bincount(minlength=tokenizer.size) + 1
    bias = load_file(fixed / "export/model.safetensors")["head_bias"]
    assert relative_error(bias.exp(), counts / counts.sum()) < 1e-6
    step = Checkpoint.read(checkpoint_path(moving, 1)).masters["head_bias"] - bias
    assert float(step.abs().max()) == pytest.approx(1e-3 / 2, rel=0.01)  # its own rate, half warmed up, and no decay
    model, ids = recall.load(fixed / "export"), random_ids(1, 5)
    assert torch.corrcoef(torch.stack([model.logits(ids)[0].mean(0), bias]))[0, 1] > 0.9
    tiny(f"model.source={fixed / 'export'}", "+experiment=resurface", "state=s16", "out=out").ok()
    first = journal(tmp_path / "out", "resurface")[0]["losses"]
    assert (first["kl"], first["prose_ce"] < math.log(tokenizer.size) - 1) == (0, True)


def test_the_average_begins_at_30_percent_and_is_scored_and_kept(trained):
    run = trained("validation.ema=0.75")
    steps = [
        Checkpoint.read(checkpoint_path(run / "pretrain", n)).masters["backbone.norm_f.weight"] for n in range(3, 9)
    ]
    expected = steps[0]
    for step in steps[1:]:
        expected = 0.75 * expected + 0.25 * step
    assert (
        relative_error(load_file(run / "pretrain/kept/ema/model.safetensors")["backbone.norm_f.weight"], expected)
        < 1e-6
    )
    assert list(measured(run, "ema_validation_loss")) == [4, 8]
    assert measured(run, "ema_validation_loss")[8] != measured(run, "validation_loss")[8]


@pytest.mark.parametrize("model", [TINY_PRETRAIN, TINY_GPT], ids=["mamba", "gpt"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_is_near_fp32_and_only_fp16_scales(trained, model, precision):
    run, plain = trained(f"precision={precision}", model=model), trained(model=model)
    assert losses(plain) != losses(run) == pytest.approx(losses(plain), rel=0.02)
    assert journal(run, "pretrain")[0]["scaler_before"]["scale"] == (1024 if precision == "fp16" else 1)
    assert measured(run, "validation_loss")[0] == measured(plain, "validation_loss")[0]


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's own, which it hides unless warnings are errors
@pytest.mark.parametrize("model", [TINY_PRETRAIN, TINY_GPT], ids=["mamba", "gpt"])
def test_the_forward_pass_goes_through_torch_compile(trained, model):
    graphs, name = [], f"counting{len(model)}"
    torch._dynamo.register_backend(lambda graph, inputs: graphs.append(graph) or graph.forward, name)
    compiled, plain = (trained("mixture.episode_tokens=0", *x, model=model) for x in ([f"compile={name}"], []))
    assert graphs
    assert losses(compiled) == losses(plain)


def test_exact_match_is_what_greedy_decoding_gives(base):
    model, prompt = recall.load(base.origin["source"], "fp32"), [5, 6, 7]
    for _ in range(3):
        prompt.append(int(model.logits([prompt])[0, -1].argmax()))
    rows = Rows.of([Example(torch.tensor(ids), 3) for ids in (prompt, prompt[:5], [*prompt[:5], prompt[5] ^ 1])])
    assert score_rows(base.model, EXACT, 4, rows)[1:] == (8, 2, 3)
    alone = score_rows(base.model, EXACT, 4, Rows.of([Example(torch.tensor(prompt), 3)]))
    assert alone.loss == pytest.approx(float(F.cross_entropy(model.logits([prompt])[0, 2:5], torch.tensor(prompt[3:]))))


def test_shards_pins_and_a_validation_file_that_is_never_opened(tiny, base_folder, tmp_path):
    for name, seed in (("train_0", 0), ("val_0", 1)):
        write_shard(tmp_path / f"{name}.bin", random_ids(1, 400, seed)[0].tolist())
    (tmp_path / "about.json").write_text("{}")
    corpus, about = (hashlib.sha256((tmp_path / x).read_bytes()).hexdigest() for x in ("train_0.bin", "about.json"))

    def run(*options):
        data = ["train=train_*.bin", "validation=val_*.bin", "manifest=about.json", *options]
        return tiny(
            *TINY_GPT, f"model.tokenizer={base_folder}", *(f"pretrain.data.{x}" for x in data), "out=out", "resume=auto"
        )

    run(f"corpus_sha256={about}").refused("corpus_sha256 is pinned to", corpus)
    run(f"manifest_sha256={corpus}").refused("manifest_sha256 is pinned to")
    run("validation=train_0.bin").refused("among the train shards too")
    (tmp_path / "val_0.bin").write_bytes(b"broken")
    run().refused("val_0.bin is truncated")
    run("train_only=true", f"corpus_sha256={corpus}", f"manifest_sha256={about}").ok()
    assert "validation_loss" not in report(tmp_path / "out")["summary"]
    tiny(*TINY_GPT, "pretrain.data.train=train_0.bin", "pretrain.data.train_only=true").refused("model.tokenizer=")


def test_a_gpt_is_no_base(trained, tiny):
    tiny(f"model.source={trained(model=TINY_GPT)}/pretrain/export").refused("is a GPT")


def test_a_sweep_compares_summaries(trained, tmp_path, capsys):
    jobs = []
    for number, options in enumerate([(), ("optimizer=adamw",)]):
        out = shutil.copytree(trained(*options, model=TINY_GPT), tmp_path / str(number))
        jobs.append(SweepJob(out, {"pretrain.optimizer": "adamw" if options else "muon"}, 0))
    summarize(jobs)
    rows = list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))
    assert [float(row["validation_loss"]) for row in rows] == [measured(x.out, "validation_loss")[8] for x in jobs]
    assert "1: pretrain.optimizer=adamw" in capsys.readouterr().out


def test_train_only_text(tmp_path):
    (tmp_path / "train.txt").write_text(prose(0))
    (tmp_path / "valid.txt").write_bytes(b"\xff")
    found = read_corpus(str(tmp_path), train_only=True)
    assert ("".join(found.train.lines()), found.evaluation.documents) == (prose(0), [])
    with pytest.raises(text_files.InputError, match="not UTF-8"):
        read_corpus(str(tmp_path))


@pytest.mark.parametrize(
    ("option", "phrase"),
    [
        ("pretrain.muon.split_qkv=joint", "need a GPT"),
        ("pretrain.validation.stride=17", "would miss targets"),
        ("pretrain.data.validation=x", "need train shards"),
        ("pretrain.compile=absent", "pretrain.compile"),
        ("state=s16", "on an exact state"),
        ("model.dtype=float16", "pretrain.precision"),
        ("pretrain.geometry.state_size=1000000000", "GiB are available"),
    ],
)
def test_settings_that_cannot_apply(tiny, option, phrase):
    tiny(*TINY_PRETRAIN, option).refused(phrase)
