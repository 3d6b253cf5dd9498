"""One sequence's overflow cannot harm the others of its batch."""

import json
import pickle
from dataclasses import replace

import pytest
import torch

import recall
from recall import StateFormat
from recall.errors import NumericalError
from recall.models.base import Base
from recall.models.hf.families import find_parts
from recall.models.hf.model import Hybrid
from recall.models.mamba2.model import Mamba2
from recall.models.variant import Variant
from recall.serving.deployed import Model
from recall.serving.generation import Sampling, generate_ids, generate_ids_or_none
from recall.state.formats import S16
from tests.helpers import random_model, report
from tests.models.hf.tiny import build, gap, stepwise

BAD = 7  # the token that overflows a state
PROMPTS = [[11, 12, 13], [14, BAD, 15, 16, 17, 18, 19, 20], [21], [22, 23, BAD], [24, 25, 26, 27]]
HEALTHY = [0, 2, 4]
FORMATS = {
    "s16": lambda N: S16,
    "int4": lambda N: StateFormat(int4=N),
    "window": lambda N: StateFormat(int8=N, window=2),
    "exact prompt": lambda N: StateFormat(int4=N, rounding="dither", exact_prompt=True),
}
each_format = pytest.mark.parametrize("format", FORMATS)
each_model = pytest.mark.parametrize("kind", ["mamba2", "hybrid"])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def plant(embeddings, projection, size):
    """Only `BAD` has a first feature, and the first layer reads that one as huge."""
    embeddings.weight[:, 0] = 0
    embeddings.weight[BAD, 0] = 1
    projection.weight[:, 0] = size


def planted_mamba2():
    source = random_model()
    model = Mamba2(source.geometry, own_sums=True).requires_grad_(False)
    model.load_state_dict(source.state_dict())
    plant(model.backbone.embeddings, model.backbone.layers[0].mixer.in_proj, 3e3)
    return model


def planted_stock(**changes):
    model = build("qwen3_5_text", **changes).requires_grad_(False)
    plant(model.get_input_embeddings(), find_parts(model).mixers[0].in_proj_qkv, 1e12)
    return model


@pytest.fixture
def planted(tokenizer):
    def make(kind, format="s16"):
        model = planted_mamba2() if kind == "mamba2" else Hybrid(planted_stock(vocab_size=tokenizer.size))
        base = Base(model, tokenizer, {"source": kind}, {}, None, "", {"kind": kind})
        return base, Variant(FORMATS[format](model.geometry.state_size))

    return make


@each_model
@each_format
def test_generate_returns_the_healthy_prompts_and_names_the_others(planted, kind, format):
    model = Model(*planted(kind, format))
    for options in ({}, {"temperature": 1.0, "top_k": 5}):
        alone = model.generate([PROMPTS[row] for row in HEALTHY], 4, **options)
        with pytest.warns(RuntimeWarning, match="prompts 2, 4 failed.*overflowed FP16"):
            found = model.generate(PROMPTS, 4, **options)
        assert found == [alone[0], None, alone[1], None, alone[2]]


@each_model
def test_a_sequence_that_fails_while_it_is_decoded_leaves_the_batch(planted, kind, monkeypatch):
    base, variant = planted(kind)
    prompts = [PROMPTS[row] for row in HEALTHY]
    expected = generate_ids(base, variant, prompts, 5, Sampling())
    choosers = Sampling.choosers

    def with_one_bad_chooser(self, keys):
        first, _, last = choosers(self, keys)
        return [first, lambda _: BAD, last]

    monkeypatch.setattr(Sampling, "choosers", with_one_bad_chooser)
    assert generate_ids_or_none(base, variant, prompts, 5, Sampling()) == [expected[0], None, expected[2]]
    assert generate_ids_or_none(base, variant, prompts, [5, 1, 5], Sampling()) == [expected[0], [BAD], expected[2]]
    with pytest.raises(NumericalError, match="overflowed FP16"):
        generate_ids(base, variant, prompts, 5, Sampling())


@each_model
@each_format
def test_a_cache_stays_whole_and_a_failed_sequence_stays_failed(planted, kind, format, tmp_path):
    model = Model(*planted(kind, format))
    clean = model.new_cache(2, prompt_end=1)
    mixed = model.new_cache(2, prompt_end=1)
    expected = model.logits([[11, 12], [13, 14]], clean)
    with pytest.warns(RuntimeWarning, match="row 1 failed"):
        found = model.logits([[11, 12], [13, BAD]], mixed)
    assert torch.equal(found[0], expected[0])
    assert found[1].isnan().all()
    for token in range(20, 27):  # until the convolution has forgotten it
        with pytest.warns(RuntimeWarning, match="row 1 failed"):
            found = model.logits([[token]] * 2, mixed)
        assert torch.equal(found[0], model.logits([[token]] * 2, clean)[0])
    mixed.select([1, 0]).save(tmp_path / "cache")
    with pytest.warns(RuntimeWarning, match="prompt 1 failed"):
        texts = model.generate([[30], [30]], 3, cache=model.load_cache(tmp_path / "cache"))
    assert texts == [None, *model.generate([[30]], 3, cache=clean.select([0]))]


def test_with_nothing_to_return_it_is_an_error_that_leaves_the_prefix_whole(planted):
    model = Model(*planted("mamba2"))
    prefix = model.prefill([11, 12])
    expected = model.generate([[13]], 3, cache=prefix)
    for name, call in {
        "prompts 1, 2": lambda: model.generate([[BAD], [13, BAD]], cache=prefix),
        "the prompt": lambda: list(model.stream([BAD], cache=prefix)),
        "the prefix": lambda: model.prefill([BAD], prefix),
        "row 0": lambda: model.logits([[BAD]]),
    }.items():
        with pytest.raises(NumericalError, match=f"{name} failed.*overflowed FP16"):
            call()
    assert model.generate([[13]], 3, cache=prefix) == expected


def test_logits_that_are_not_finite_fail_their_own_sequence_alone(planted, monkeypatch):
    model = Model(*planted("mamba2"))
    expected = model.generate([[11]], 1, temperature=1.0)
    logits = Mamba2.logits
    monkeypatch.setattr(Mamba2, "logits", lambda *given: logits(*given) * torch.tensor([[[1]], [[torch.nan]]]))
    with pytest.warns(RuntimeWarning, match="prompt 2 failed.*logits are not finite"):
        assert model.generate([[11], [12]], 1, temperature=1.0) == [*expected, None]


def test_a_drafter_that_overflows_does_not_change_the_text(planted):
    base, variant = planted("mamba2")
    drafter = Model(base, variant)
    teacher = Model(replace(base, model=random_model()), variant)
    assert teacher.generate(PROMPTS[:2], 4, draft=drafter) == teacher.generate(PROMPTS[:2], 4)
    with pytest.warns(RuntimeWarning, match="prompt 2 failed"):
        assert drafter.generate(PROMPTS[:2], 4, draft=teacher) == [*drafter.generate(PROMPTS[:1], 4), None]


def test_the_error_of_a_pass_names_its_sequences_and_travels_between_ranks():
    model = planted_mamba2()
    variant = Variant(S16)
    with pytest.raises(NumericalError) as caught:
        model(torch.tensor([[11], [BAD], [12]]), variant, model.new_cache(variant, 3))
    assert caught.value.rows == [1]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.filterwarnings("default:prompt 2 failed")
def test_the_job_gives_every_healthy_output_and_fails(recall_cli, tokenizer, tmp_path):
    planted_mamba2().save(tmp_path / "base", tokenizer)
    prompts = ["the state", f"the{tokenizer.decode([BAD])}", "of the"]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    result = recall_cli("+experiment=generate", "model.source=base", "state=s16", "prompts=prompts.jsonl", "out=out")
    assert result.status == 1
    assert "error: prompt 2 of 3 left the finite range" in result.err
    first, last = recall.load("base").generate(prompts[::2])
    for lines in (result.out, (tmp_path / "out/generations.jsonl").read_text()):
        assert [json.loads(line)["output"] for line in lines.splitlines()] == [first, None, last]
    assert "prompt 2" in report(tmp_path / "out")["error"]


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}, {"use_cache": False}], ids=str)
def test_transformers_generate_ends_the_failed_sequence_alone(options):
    model = recall.wrap(planted_stock(), state="s16")

    def generated(second):
        torch.manual_seed(0)
        ids = torch.tensor([[11, 12, 13], second])
        return model.generate(ids, max_new_tokens=4, eos_token_id=2, suppress_tokens=[BAD], **options)

    expected = generated([14, 15, 16])
    with pytest.warns(RuntimeWarning, match="rows? (1|2, 3) failed"):
        found = generated([14, BAD, 16])
    assert torch.equal(found[0], expected[0][: found.shape[1]])
    assert found[1, 3] == 2


def test_a_wrapped_model_keeps_the_healthy_rows_of_its_cache():
    model = recall.wrap(planted_stock(), state="int8")
    ids = torch.arange(11, 29).view(2, 9)
    expected, _ = stepwise(model, ids, 1)
    ids[0, 1] = BAD
    with pytest.warns(RuntimeWarning, match="row 0 failed"):
        found, cache = stepwise(model, ids, 1)
    assert torch.equal(found[1], expected[1])
    assert found[0, 1:].isnan().all()
    cache.reorder_cache(torch.tensor([1]))
    assert gap(model(ids[1:, :1], cache=cache).logits, model(ids[1:, [*range(9), 0]]).logits[:, -1:]) < 1e-3
    with torch.enable_grad(), pytest.raises(NumericalError, match="row 0 failed"):
        model.requires_grad_()(ids)
