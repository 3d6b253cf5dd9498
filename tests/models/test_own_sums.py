import copy
import pickle
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import recall
from recall.errors import NumericalError
from recall.models.mamba2.model import Mamba2
from recall.models.overflow import SequenceOverflowError
from recall.models.variant import Variant
from recall.runs.context import Context
from recall.state.formats import FP32
from recall.state.presets import resolve
from tests.helpers import GEOMETRY, random_adapter, random_ids, random_model, relative_error, report
from tests.models.test_mamba2 import full_variant, logits

OPTIONS = {"bias": True, "conv_bias": False, "conv_width": 3, "dt_min": 0.02, "dt_max": 0.05, "heads": 6, "groups": 3}


def own(model):
    twin = Mamba2(model.geometry, own_sums=True).requires_grad_(False)
    twin.load_state_dict(model.state_dict())
    return twin


def with_basis(variant, geometry):
    matrices = torch.randn(*geometry.table_shape, geometry.state_size, generator=torch.Generator().manual_seed(0))
    return replace(variant, tables=torch.linalg.qr(matrices)[0][:, :, None].repeat(1, 1, 2, 1, 1).half())


def test_both_orders_give_one_function_and_one_gradient():
    models, ids = [model := random_model(**OPTIONS), own(model)], random_ids(2, 70)
    variant = with_basis(Variant(FP32, adapter=random_adapter(model.geometry)), model.geometry)
    outputs = [logits(each.requires_grad_(), ids, variant) for each in models]
    assert 0 < relative_error(*outputs) < 1e-5
    gradients = [
        torch.autograd.grad(out.square().mean(), [*each.parameters(), *variant.adapter.parameters()])
        for each, out in zip(models, outputs, strict=True)
    ]
    for index, (a, b) in enumerate(zip(*gradients, strict=True)):
        through_fp16 = index >= len([*model.parameters()])  # as the adapter's gradients pass
        assert relative_error(a, b) < (2e-3 if through_fp16 else 1e-4)


@pytest.mark.parametrize("changes", [{}, OPTIONS])
@pytest.mark.parametrize("kind", ["plain", "fp32", "tables", "basis", "window"])
def test_the_decoder_gives_the_bits_of_training(threads, kind, changes):
    model, ids, draw = own(random_model(**changes)), random_ids(5, 40), random.Random(threads)
    variant = full_variant(model, "sq3p25")
    variant = {
        "plain": Variant(resolve("s16", 32)),
        "fp32": replace(variant, format=FP32),
        "tables": variant,
        "basis": with_basis(variant, model.geometry),
        "window": replace(variant, format=replace(variant.format, window=4)),
    }[kind]
    trained, cache, pieces = logits(model, ids, variant), model.new_cache(variant, 5), []
    size = cache.nbytes
    with torch.no_grad():
        for piece in ids.tensor_split(sorted(draw.sample(range(1, 40), 30)), dim=1):
            pieces.append(logits(model, piece, variant, cache))
            assert cache.nbytes == size
            assert (cache.decoder is not None) == (piece.shape[1] == 1)
    assert torch.equal(torch.cat(pieces, dim=1), trained)


@pytest.mark.parametrize("share", [copy.copy, lambda x: x.select([0, 1]), lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_decoding_in_place_changes_nothing_that_was_handed_out(share):
    model, ids = own(random_model()), random_ids(2, 4)
    variant = full_variant(model, "sq3p25")
    cache, whole = model.new_cache(variant, 2), logits(model, ids, variant)
    model(ids[:, :1], variant, cache)
    state = cache.states[0]
    held = state.decode()
    model(ids[:, 1:2], variant, cache)
    other = share(cache)
    for each in (cache, other):
        assert torch.equal(torch.cat([logits(model, ids[:, [t]], variant, each) for t in (2, 3)], 1), whole[:, 2:])
    assert torch.equal(state.decode(), held)


@torch.no_grad()
def test_the_decoder_reports_an_overflow_and_marks_the_sequence_in_the_cache():
    model, variant = own(random_model()), Variant(resolve("s16", 32))
    model.backbone.layers[1].mixer.conv1d.bias += 1e6
    cache = model.new_cache(variant, 1)
    with pytest.raises(NumericalError, match="overflowed FP16"):
        model(random_ids(1, 1), variant, cache)
    assert not cache.torn
    assert all(state.decode().isnan().all() for state in cache.states)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_stay_so_and_give_the_bits_of_their_fp32_copy(dtype, tokenizer, tmp_path):
    for name, kept in (("narrow", dtype), ("wide", torch.float32)):
        random_model().save(tmp_path / name, tokenizer)
        file = tmp_path / name / "model.safetensors"
        save_file({key: x.to(dtype).to(kept).clone() for key, x in load_file(file).items()}, file)
    narrow, wide = (recall.load(tmp_path / name) for name in ("narrow", "wide"))
    assert {x.dtype for x in narrow._base.model.parameters() if x.ndim == 2} == {dtype}
    assert torch.equal(narrow.logits(ids := random_ids(2, 30)), wide.logits(ids))
    assert narrow.generate(["ban", "ba"], 5) == wide.generate(["ban", "ba"], 5)
    assert narrow._base.fingerprint == wide._base.fingerprint


def test_a_shape_that_does_not_fill_the_lanes_keeps_torchs_order():
    assert not Mamba2(replace(GEOMETRY, d_model=40), own_sums=True).own_sums


@pytest.mark.slow
def test_the_order_is_bound_and_goes_with_an_export(finished, tiny, recall_cli, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Context, "own_sums", False)
        tiny("+experiment=resurface", "out=old").ok()
    tiny("parent=old", "out=more").ok()
    recall_cli("+experiment=audit", "run=more", "audit.replay=true").ok()
    for run, order in ((finished, "recall"), (tmp_path / "more", None)):
        assert report(run)["binding"].get("numerics.sums") == order
        assert recall.load(run / "resurface_more/export")._base.model.own_sums == bool(order)


@pytest.mark.parametrize("changes", [{}, OPTIONS])
@pytest.mark.parametrize("count", [1, 3, 70])
def test_an_ending_has_the_bits_and_the_gradient_of_the_whole_pass(count, changes):
    model, ids = own(random_model(**changes)), random_ids(2, 70)
    variant, rows = full_variant(model, "sq3p25"), []
    whole = model(ids, variant)
    model.backbone.layers[-1].register_forward_hook(lambda *given: rows.append(given[2].out.shape[1]))
    ending = model.ending(count, ids, variant)
    assert rows == [count]
    assert torch.equal(ending.hidden, whole.hidden[:, -count:])
    assert torch.equal(torch.stack(ending.gate_logits), torch.stack(whole.gate_logits))
    masters = list(variant.adapter.parameters())
    gradients = [torch.autograd.grad(x.hidden[:, -count:].sum(), masters) for x in (ending, whole)]
    assert max(map(relative_error, *gradients)) < 2e-3  # they pass through FP16


@pytest.mark.parametrize("layer", [0, -1])
@torch.no_grad()
def test_an_ending_names_the_sequence_whose_early_token_overflowed(layer):
    """The state has forgotten that token by the end, so only its own output shows the sequence."""
    model, ids = own(random_model()), random_ids(3, 40)
    mixer, variant = model.backbone.blocks[layer].mixer, full_variant(model, "sq3p25")
    inputs = mixer._own_inputs

    def with_huge_query(*given):
        (u, decay, B, C), add_skip = inputs(*given)
        C[1, 2] = torch.inf
        return (u, decay, B, C), add_skip

    mixer._own_inputs = with_huge_query
    with pytest.raises(SequenceOverflowError) as caught:
        model.ending(1, ids, variant, model.new_cache(variant, 3))
    assert caught.value.rows == [1]
