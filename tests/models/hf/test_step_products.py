"""A hybrid's linear layers take Recall's own product in a step of decoding, in a job's model and in a wrapped one."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import recall
from recall.kernels.linear import ordered
from recall.models.hf.model import Hybrid
from recall.models.hf.step_products import StepProducts
from tests.models.hf.tiny import build


@pytest.mark.parametrize("hold", [recall.wrap, lambda stock: Hybrid(stock).stock])
@torch.no_grad()
def test_a_step_has_the_same_bits_in_any_batch_and_a_longer_pass_has_torchs(hold):
    head = pickle.loads(pickle.dumps(hold(build("qwen3_5")).get_output_embeddings()))
    x = torch.randn(40, 2, head.in_features, generator=torch.Generator().manual_seed(0))
    own, theirs = ordered.linear(x, head.weight), F.linear(x, head.weight)
    assert not torch.equal(own, theirs)
    assert torch.equal(head(x), theirs)
    for batch in (1, 7, 40):
        assert torch.equal(head(x[:batch, :1]), own[:batch, :1])


@torch.no_grad()
def test_a_step_that_the_product_cannot_take_is_torchs():
    layer, x = torch.nn.Linear(32, 8), torch.ones(2, 1, 32)
    StepProducts.give(layer)
    with torch.enable_grad():
        assert torch.equal(torch.autograd.grad(layer(x).sum(), layer.weight)[0], torch.full((8, 32), 2.0))
    layer(x)
    assert layer.weight.untyped_storage().resizable()
    assert layer(x[:0]).shape == (0, 1, 8)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(x[..., :16])
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    assert layer.bfloat16()(x.bfloat16()).dtype == torch.bfloat16


def test_unwrapping_leaves_only_what_others_have_put_on_the_layers():
    model = build("qwen3_5")
    before, after, *_ = linear = [x for x in model.modules() if isinstance(x, torch.nn.Linear)]
    before.forward = before.forward
    recall.wrap(model)
    after.forward = print
    assert sum("forward" in vars(x) for x in linear) > 2
    recall.unwrap(model)
    assert [x for x in linear if "forward" in vars(x)] == [before, after]
