import pytest
import torch
import transformers

from recall.models.adapter import Adapter
from recall.models.mamba2.geometry import Geometry
from recall.models.mamba2.model import Mamba2
from recall.models.variant import Variant
from recall.state.formats import FP32, S16
from recall.state.presets import resolve
from recall.state.tables import identity_tables
from tests.helpers import GEOMETRY, random_adapter, random_ids, random_model, relative_error

ODD = {"d_model": 30, "heads": 6, "head_dim": 10, "state_size": 12, "groups": 3, "conv_width": 3, "bias": True}


def logits(model, ids, variant, cache=None, **options):
    return model.logits(model(ids, variant, cache, **options).hidden)


def full_variant(model, state):
    g, generator = model.geometry, torch.Generator().manual_seed(0)
    tables = torch.rand(g.table_shape, generator=generator).argsort().to(torch.uint8)
    return Variant(resolve(state, g.state_size), tables, random_adapter(g))


@pytest.mark.parametrize("changes", [{"groups": 1}, {"groups": 2}, {"groups": 4}, {"tied": True}, ODD])
def test_fp32_matches_transformers(changes, tokenizer, tmp_path):
    model, ids = random_model(**changes), random_ids(2, 50)
    model.save(tmp_path, tokenizer)
    oracle = transformers.Mamba2ForCausalLM.from_pretrained(tmp_path)
    assert relative_error(logits(model, ids, Variant(FP32)), oracle(ids).logits) < 1e-5


def test_the_8b_geometry_has_the_published_sizes():
    geometry = Geometry(layers=56, d_model=4096, heads=128, head_dim=64, state_size=128, groups=8, vocabulary=256_000)
    with torch.device("meta"):
        model, adapter = Mamba2(geometry), Adapter(geometry, -4)
    sizes = [(len(each.state_dict()), sum(p.numel() for p in each.parameters())) for each in (model, adapter)]
    assert sizes == [(507, 8_236_999_680), (224, 1_154_104)]
    assert model.new_cache(Variant(S16), 1).nbytes == 122_028_032
    quantized = Variant(resolve("sq3p25", 128), identity_tables(geometry.table_shape))
    assert model.new_cache(quantized, 1).nbytes == 28_499_968
    assert model.new_cache(quantized, 3).nbytes == 3 * 28_442_624 + 57_344


@pytest.mark.parametrize(("state", "changes"), [("sq3p25", {}), ("s16", {}), ("fp32", {}), ("sq3p25", ODD)])
def test_any_pieces_give_the_training_forward_bit_for_bit(threads, state, changes):
    """The two thread counts share the single cuts between them, four in a row to each."""
    model, ids = random_model(**changes), random_ids(1, 64)
    variant = full_variant(model, state)
    trained = logits(model, ids, variant)
    assert trained.requires_grad
    single = [[cut] for cut in range(1, 64) if cut // 4 % 2 == threads - 1]
    for cuts in [*single, list(range(1, 64)), [5, 8], [1, 3, 6]]:
        cache = model.new_cache(variant, 1)
        size = cache.nbytes
        with torch.no_grad():
            pieces = [logits(model, piece, variant, cache) for piece in ids.tensor_split(cuts, dim=1)]
        assert torch.equal(torch.cat(pieces, dim=1), trained)
        assert cache.nbytes == size


@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_a_prompt_shorter_than_the_convolution(tokens):
    model, ids = random_model(), random_ids(1, 8)
    assert torch.equal(logits(model, ids[:, :tokens], Variant(S16)), logits(model, ids, Variant(S16))[:, :tokens])


@pytest.mark.parametrize("changes", [{}, {"bias": True, "dt_min": 0.5, "dt_max": 1.0}])
def test_padding_does_not_enter_the_state(changes):
    model, ids = random_model(**changes), random_ids(2, 9)
    variant, mask = full_variant(model, "sq3p25"), torch.arange(9) >= torch.tensor([[6], [0]])
    assert torch.equal(logits(model, ids, variant, mask=mask)[:1, 6:], logits(model, ids[:1, 6:], variant))


def test_dt_limits_hold_in_prefill_and_decode():
    """Under limits (0.5, 1), a bias of -30 or +30 must act as the constant dt of that limit."""
    ids = random_ids(1, 6)
    for bias, dt in ((-30.0, 0.5), (30.0, 1.0)):
        limited, constant = random_model(dt_min=0.5, dt_max=1.0), random_model()
        for a, b in zip(limited.backbone.layers, constant.backbone.layers, strict=True):
            a.mixer.dt_bias.fill_(bias)
            b.mixer.in_proj.weight[-GEOMETRY.heads :] = 0
            b.mixer.dt_bias.fill_(torch.tensor(dt).expm1().log())
        cache = limited.new_cache(Variant(FP32), 1)
        stepped = torch.cat([logits(limited, token, Variant(FP32), cache) for token in ids.split(1, dim=1)], dim=1)
        assert relative_error(stepped, logits(constant, ids, Variant(FP32))) < 1e-5
        assert torch.equal(stepped, logits(limited, ids, Variant(FP32)))


def test_tables_leave_an_exact_state_unchanged_and_choose_what_is_dropped():
    model, ids = random_model(), random_ids(1, 30)
    tables, format = full_variant(model, "fp32").tables, resolve("sq3p25", GEOMETRY.state_size)
    assert relative_error(logits(model, ids, Variant(FP32, tables)), logits(model, ids, Variant(FP32))) < 1e-6
    caches = [model.new_cache(Variant(each), 1) for each in (S16, S16, format)]
    for variant, cache in zip((Variant(S16), Variant(S16, tables), Variant(format, tables)), caches, strict=True):
        model(ids[:, :1], variant, cache)
    plain, ordered, packed = (cache.layers[0].state.decode()[0, -1] for cache in caches)
    assert torch.equal(ordered, plain[:, tables[0, -1].long()])
    assert ordered[:, -format.dropped :].any()
    assert not packed[:, -format.dropped :].any()


def test_a_fresh_adapter_changes_no_bit():
    model, ids, fresh = random_model(), random_ids(2, 20), Adapter(GEOMETRY, -4)
    assert torch.equal(logits(model, ids, Variant(S16, adapter=fresh)), logits(model, ids, Variant(S16)))
    assert list(fresh.exported())[:4] == ["layer0.V_read", "layer0.g_read", "layer0.router_w", "layer0.router_b"]


def test_the_adapter_is_its_formula_on_fp16_values():
    layer, generator = random_adapter(GEOMETRY).layer0, torch.Generator().manual_seed(0)
    y, v = torch.randn(4, 16, generator=generator), torch.randn(32, generator=generator)
    V, g, w, b = (master.half().float() for master in layer.parameters())
    expected = y + torch.sigmoid(w @ v + b) * g[:, None] * (V @ y)
    assert relative_error(layer(y[None, None], v[None, None])[0][0, 0], expected) < 1e-6


def test_recomputing_layers_changes_no_gradient_and_keeps_no_state():
    model, ids = random_model(), random_ids(1, 64)
    variant, gradients, kept = full_variant(model, "sq3p25"), [], []
    for recompute in (False, True):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            hidden = model(ids, variant, recompute=recompute).hidden
        gradients.append(torch.autograd.grad(hidden.sin().sum(), list(variant.adapter.parameters())))
        kept.append(sum(sizes))
    assert all(map(torch.equal, *gradients))
    assert kept[1] < 64 * GEOMETRY.d_model * (GEOMETRY.layers + 2) < kept[0]
    assert kept[0] < 64 * GEOMETRY.inner * GEOMETRY.state_size  # one layer's dense state for every token


@pytest.mark.parametrize("changes", [{}, {"tied": False, "bias": True}, {"conv_bias": False, "groups": 1}])
def test_a_geometry_counts_its_models_parameters(changes):
    model = random_model(**changes)
    assert model.geometry.parameters == sum(weight.numel() for weight in model.parameters())
