import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from benchmarks import floor, gguf_files, llama_cpp, whole_model
from benchmarks.llama_cpp import LlamaCpp
from recall.errors import InputError, ProofError
from recall.files.source import Source
from recall.jobs.settings import QwenSizes
from recall.models.base import load_base
from recall.models.hf.model import Hybrid
from recall.models.mamba2.geometry import Geometry
from recall.models.mamba2.initialization import fresh_model
from recall.models.variant import EXACT
from recall.state.formats import S16
from tests.helpers import report

SHAPE = Geometry(2, d_model=32, heads=4, head_dim=16, state_size=32, groups=2, vocabulary=4096)
ASKED = ["+experiment=benchmark", "benchmark.parts=[llama_cpp]", "benchmark.tokens=8", "benchmark.repeats=2", "out=out"]
ASKED += [f"benchmark.llama_cpp.geometry.{key}={getattr(SHAPE, key)}" for key in ("layers", "d_model", "heads")]
ASKED += [
    f"benchmark.llama_cpp.geometry.{key}={getattr(SHAPE, key)}" for key in ("head_dim", "state_size", "vocabulary")
]
ASKED += ["benchmark.llama_cpp.batches=[16]", "benchmark.llama_cpp.hybrid=null"]
SIZES = {"layers": 4, "d_model": 32, "mlp": 64, "heads": 2, "head_dim": 32, "query_heads": 2, "kv_heads": 1}
SIZES |= {"attention_dim": 64, "vocabulary": 4096}
WITH_HYBRID = [*ASKED[:-1], *(f"benchmark.llama_cpp.hybrid.{key}={size}" for key, size in SIZES.items())]
installed = pytest.mark.skipif(llama_cpp.missing(None) is not None, reason="needs llama.cpp on PATH")


def opened(folder, subject):
    return whole_model.WholeModel(folder, subject, lambda *_: S16, {"llama.cpp": LlamaCpp(None, 1)})


def shaken(model=None):
    """No two parameters are alike, and none is at a value that would hide it."""
    model = model or fresh_model(SHAPE, 0, "plain", []).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


class StandIn(LlamaCpp):
    """It has llama.cpp's interface, Recall's own logits, and fixed times."""

    error = 0.0

    def version(self, file):
        return "of a test"

    def logits(self, file, text):
        model, ids = load_base(Source(file.parent), torch.device("cpu")).model, torch.tensor(list(text.encode()))
        return ids, model.logits(model(ids[None], EXACT).hidden)[0, -1] * (1 + self.error)

    def prefill_seconds(self, file, tokens, piece):
        return {2: 0.5, 4: 0.25, 8: 1.0}[piece] / (4 if self.folder == "reads_fast" else 1)

    def decoding_seconds(self, file, batch, steps):
        return 0.5 * steps / (4 if self.folder == "decodes_fast" else 1)


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(llama_cpp, "missing", lambda folder: None)
    monkeypatch.setattr(llama_cpp, "LlamaCpp", StandIn)


def test_the_peer_runs_at_its_best_and_the_multiples_follow(tiny, tmp_path, stand_in):
    out = tiny(*ASKED, "benchmark.llama_cpp.pieces=[2,4,512]").ok().out
    found = report(tmp_path / "out")
    times = {(row["race"].removeprefix("whole model in "), row["work"]): row for row in found["timings"]}
    assert len(times) == 2 * 2 * 3
    assert times["float32, prefill 8", "llama.cpp"]["tokens_a_second"] == 8 / 0.25
    assert times["bfloat16, decode 16", "llama.cpp"]["tokens_a_second"] == 16 / 0.5
    ours = times["float32, decode 16", "Recall"]
    assert ours["tokens_a_second"] / 32 == pytest.approx(1 / ours["ratios"]["llama.cpp"])
    assert set(ours["ratios"]) == {"llama.cpp", whole_model.FLOOR}
    assert found["checks"].keys() == {"agreement, llama.cpp in float32", "agreement, llama.cpp in bfloat16"}
    assert (found["peers"]["llama.cpp"], found["updates"]) == ("of a test", [])
    assert "Tokens a second" in out
    assert not (tmp_path / "out/.whole_model").exists()


def test_each_row_is_a_multiple_of_its_fastest_build(tiny, tmp_path, stand_in):
    builds = ["benchmark.llama_cpp.folder=reads_fast", "benchmark.llama_cpp.other_folders=[decodes_fast]"]
    tiny(*WITH_HYBRID, *builds, "benchmark.llama_cpp.dtypes=[float32]").ok()
    found = report(tmp_path / "out")
    ours = [row for row in found["timings"] if row["work"] == "Recall"]
    rows = whole_model.speed_table(found["peers"], found["timings"]).rows
    assert [row[0].split()[1] for row in rows] == ["model", "model", "hybrid", "hybrid"]
    for row, own, theirs in zip(rows, ours, [8 / 0.25, 16 / 0.125] * 2, strict=True):
        assert row[-2] == f"{own['tokens_a_second'] / theirs:.2f}"
    assert len(found["checks"]) == 2 * 2


def test_the_prompt_is_exact_as_in_a_server(tiny, stand_in, monkeypatch):
    formats, generate = set(), whole_model.Model.generate

    def noted(model, *arguments):
        formats.add(model.state)
        return generate(model, *arguments)

    monkeypatch.setattr(whole_model.Model, "generate", noted)
    tiny(*ASKED).ok()
    assert [(format.exact_prompt, format.tiered) for format in formats] == [(True, True)]


def test_other_logits_are_not_timed(tiny, tmp_path, stand_in, monkeypatch):
    monkeypatch.setattr(StandIn, "error", 1e-4)
    tiny(*ASKED).refused("Recall and llama.cpp disagree")
    assert not (tmp_path / "out/.whole_model").exists()


def test_a_missing_peer_is_named_with_its_cure(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    assert "llama.cpp is left out: it is not installed; install it" in tiny(*ASKED).ok().out
    assert report(tmp_path / "out")["peers"]["llama.cpp"] is None
    tiny(*ASKED, "out=other", "benchmark.llama_cpp.folder=nowhere").refused("nowhere, which has no program")
    assert not (tmp_path / "other").exists()


def test_a_program_that_fails_is_quoted(tmp_path):
    program = tmp_path / "llama-batched-bench"
    program.write_text("#!/bin/sh\necho 'error: unknown architecture' >&2\necho bye >&2\nexit 3\n")
    program.chmod(0o755)
    with pytest.raises(InputError, match="failed with status 3: error: unknown architecture"):
        LlamaCpp(str(tmp_path), 1).decoding_seconds(tmp_path / "model.gguf", 1, 1)


def test_the_file_holds_every_weight_in_its_type(tmp_path):
    model = shaken()
    gguf_files.write_mamba2(tmp_path / "model.gguf", model, torch.bfloat16)
    stored = {x.name: x for x in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert sum(x.n_elements for x in stored.values()) == SHAPE.parameters
    mixer, projection = model.backbone.layers[1].mixer, stored["blk.1.ssm_in.weight"]
    assert np.array_equal(stored["blk.1.ssm_a"].data[:, 0], -mixer.A_log.exp())
    widened = gguf.dequantize(projection.data, projection.tensor_type)
    assert np.array_equal(widened, mixer.in_proj.weight.bfloat16().float())


def test_recall_races_with_its_own_sums_on_weights_as_narrow_as_the_peers(tmp_path):
    subject = whole_model.mamba2(SHAPE, "bfloat16")
    subject.write(tmp_path / "model")
    model = opened(tmp_path / "model", subject).base.model
    assert (model.own_sums, model.head.weight.dtype, model.head.dtype) == (True, torch.bfloat16, torch.float32)


def test_the_floor_reads_every_byte(threads):
    assert floor.fastest_read(2**20)() == 2**20


@installed
def test_llama_cpp_gives_the_same_logits_but_not_for_other_weights(tmp_path, tokenizer):
    shaken().save(tmp_path, tokenizer)
    both = opened(tmp_path, whole_model.mamba2(SHAPE, "float32"))
    gguf_files.write_mamba2(both.file, shaken(), torch.float32)
    both.agreement("llama.cpp")
    other = shaken()
    other.geometry = replace(SHAPE, eps=1e-3)
    gguf_files.write_mamba2(both.file, other, torch.float32)
    with pytest.raises(ProofError, match=r"Recall and llama\.cpp disagree"):
        both.agreement("llama.cpp")


@installed
def test_llama_cpp_gives_a_hybrids_logits_but_not_for_other_decays(tmp_path, tokenizer):
    sizes = QwenSizes(**SIZES)
    Hybrid(shaken(whole_model.random_qwen(sizes))).save(tmp_path, tokenizer)
    both, stock = opened(tmp_path, whole_model.qwen(sizes)), shaken(whole_model.random_qwen(sizes))
    gguf_files.write_qwen(both.file, stock)
    both.agreement("llama.cpp")
    stock.model.layers[0].linear_attn.A_log -= 1
    gguf_files.write_qwen(both.file, stock)
    with pytest.raises(ProofError, match=r"Recall and llama\.cpp disagree"):
        both.agreement("llama.cpp")


@installed
def test_llama_cpp_is_timed(tiny, tmp_path):
    tiny(*ASKED).ok()
    found = report(tmp_path / "out")
    assert sum(row["work"] == "llama.cpp" and row["median_ms"] > 0 for row in found["timings"]) == 4
    assert ", with " in found["peers"]["llama.cpp"]
