"""The scans on an engine's pages. Without a GPU, the Triton kernels run under Triton's interpreter."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from recall import StateFormat, delta_scan, scan
from recall.kernels.pool import reference
from recall.kernels.pool.interface import Gating
from recall.state.formats import S16
from recall.state.heads import WIDTHS
from recall.state.noise import draw
from recall.state.packing import encode
from tests.helpers import relative_error
from tests.kernels.compiler import compiled_by
from tests.kernels.pools import MARGIN, batch_of, layer_of, new_pool, step, text_of, weights_of

kernels = pytest.importorskip("recall.kernels.pool.triton", reason="Triton is built for Linux only")
# The interpreter computes in NumPy, which warns where a GPU silently makes inf or NaN.
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered:RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKENDS = [pytest.param(reference, id="reference"), pytest.param(kernels, id="triton")]
TOLERANCE = 1e-5  # the activations differ in their last bits. No code flips under these seeds
TIERS = StateFormat(3, 9, 2)
BY_HEAD = StateFormat(heads=(((3, 5), (2, 16), (6, 2)), ()), size=14)
TWO_GROUPS = (4, 20, 14, 2)
CASES = {
    "mamba2, tiers, limits on dt": ("mamba2", TIERS, {"gating": Gating(step_limits=(0.2, 0.5))}),
    "mamba2, by head, a basis": ("mamba2", BY_HEAD, {"matrices": True}),
    "mamba2, a window": ("mamba2", replace(TIERS, window=3, rounding="stochastic", seed=5), {}),
    "delta, beta up to 2": ("delta", replace(TIERS, refit=True), {"gating": Gating(largest_beta=2.0)}),
    "delta, by head, a basis": ("delta", BY_HEAD, {"matrices": True}),
    "delta, dense with a window": ("delta", StateFormat(dense="bf16", window=2), {}),
    "kda, dither": ("kda", replace(TIERS, rounding="dither", stored_scale=True), {}),
    "kda, by head, a window": ("kda", replace(BY_HEAD, window=4), {"gating": Gating(lowest_log_decay=-5.0)}),
    "kda, groups and two blocks of a window": ("kda", StateFormat(14, 0, 0, window=3), {"sizes": TWO_GROUPS}),
}


def on_both(cases):
    """The interpreter takes seconds for each."""
    pairs = [pytest.param(reference, name, id=f"reference, {name}") for name in cases]
    pairs += [pytest.param(kernels, name, id=f"triton, {name}", marks=pytest.mark.slow) for name in cases]
    return pytest.mark.parametrize(("backend", "case"), pairs)


def made(case):
    rule, format, options = CASES[case]
    return layer_of(rule, format, device=DEVICE, **options)


def in_one_scan(layer, text):
    """Returns a text's output and its last state, from the families' formulas and Recall's public scans."""
    H, P, N, G = layer.H, layer.P, layer.N, layer.G
    rates, bias, skip = weights_of(layer)
    values = text.values.view(1, -1, H, P)
    keys = text.keys.view(1, -1, G, N)
    queries = text.queries.view(1, -1, G, N)
    gates = text.gates[None] + bias
    if layer.rule != "mamba2":
        keys = F.normalize(keys, dim=-1)
        queries = F.normalize(queries, dim=-1) / N**0.5
    keys, queries = (x.gather(3, layer.order.long().expand_as(x)) for x in (keys, queries))
    if layer.matrices is not None:
        keys = (layer.matrices[0] @ keys[..., None])[..., 0]
        queries = (layer.matrices[-1] @ queries[..., None])[..., 0]
    if layer.rule == "mamba2":
        dt = F.softplus(gates).clamp(*layer.gating.step_limits)
        y, state = scan(dt[..., None] * values, (dt * rates).exp(), keys, queries, layer.format)
        return (y + skip[:, None] * values)[0].flatten(1), state
    rates = rates.exp()
    if layer.rule == "kda":
        gates = gates.view(1, -1, H, N)
        gates = gates.gather(3, layer.order.long().repeat_interleave(H // G, dim=0).expand_as(gates))
        rates = rates[:, None]
    lowest = layer.gating.lowest_log_decay
    decay = (-rates * F.softplus(gates) if lowest is None else lowest * (rates * gates).sigmoid()).exp()
    beta = layer.gating.largest_beta * text.betas[None].sigmoid()
    scales = layer.scales
    y, state = delta_scan(values, decay, beta, keys * scales, keys / scales, queries / scales, layer.format)
    return y[0].flatten(1), state


@pytest.mark.slow
@on_both(CASES)
def test_chunks_steps_and_drafts_give_what_one_scan_gives(backend, case):
    layer = made(case)
    a = text_of(layer, 10, seed=2)
    b = text_of(layer, 5, seed=3)
    wrong = text_of(layer, 10, seed=4)
    drafted = a._make(None if x is None else torch.cat([x[:7], y[7:]]) for x, y in zip(a, wrong, strict=True))
    memory, pool = new_pool(layer)
    padding = (a, (1, 1), 0, [0])
    a1, b1 = step(backend, layer, pool, [(a, (0, 4), 3, [3]), (b, (0, 1), 7, [7])])
    b2, a2, _ = step(backend, layer, pool, [(b, (1, 2), 7, [7]), (a, (4, 5), 3, [3]), padding])
    a3, b3, _ = step(backend, layer, pool, [(drafted, (5, 8), 3, [3, 4, 5]), (b, (2, 5), 7, [7]), padding], columns=3)
    [a4] = step(backend, layer, pool, [(a, (7, 10), 4, [3, 4, 5])], columns=3)  # the second draft was refused
    for text, pieces, page in ((a, [a1, a2, a3[:2], a4], 5), (b, [b1, b2, b3], 7)):
        y, state = in_one_scan(layer, text)
        assert relative_error(torch.cat(pieces), y) < TOLERANCE
        assert relative_error(reference.read_page(layer, pool, page, len(y)).decode(), state.decode()) < TOLERANCE
    assert (memory[[0, 1, 2, 6, 8]] == -1).all()
    assert (memory[:, :MARGIN] == -1).all() and (memory[:, -MARGIN:] == -1).all()


@on_both([name for name in CASES if "basis" not in name])
def test_unpacking_and_packing_are_the_codecs_own(backend, case):
    layer = made(case)
    text = text_of(layer, 5, seed=2)
    _, pool = new_pool(layer)
    step(reference, layer, pool, [(text, (0, 5), 2, [2])])
    pages = torch.tensor([6, 2], dtype=torch.int32, device=DEVICE)
    dense = backend.unpack(layer, pool, pages, torch.tensor([0, 5], device=DEVICE))
    order = layer.order.long().repeat_interleave(layer.H // layer.G, dim=0)[:, None].expand_as(dense)
    scales = layer.scales.repeat_interleave(layer.H // layer.G, dim=0)[:, None]
    assert not dense[0].any()
    assert relative_error((dense.gather(3, order) * scales)[1:], in_one_scan(layer, text)[1].decode()) < TOLERANCE

    dense = torch.randn(dense.shape, generator=torch.Generator().manual_seed(5)).to(DEVICE)
    last = torch.tensor([0, 9], device=DEVICE)
    assert not backend.pack(layer, pool, pages, last, dense).any()
    noise = draw(layer.format, last, 1, layer.H, layer.P).at(0) if layer.format.noisy else None
    expected = encode(dense.gather(3, order) * scales, layer.format, noise).decode()
    found = [reference.read_page(layer, pool, page, position).decode() for page, position in ((6, 1), (2, 10))]
    assert torch.equal(torch.cat(found), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_tiers_of_any_length_and_width_give_the_codecs_bytes_in_place(seed):
    chance = random.Random(seed)
    widths = chance.sample(WIDTHS, len(WIDTHS))
    heads = tuple(tuple((chance.randint(1, 19), width) for width in half) for half in (widths[:4], widths[4:]))
    layer = layer_of("mamba2", StateFormat(heads=heads, size=80), (2, 3, 80, 1), DEVICE)
    dense = torch.randn(1, 2, 3, 80, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    text = text_of(layer, 2, seed)
    text.gates[:] = -200  # dt is 0 in any arithmetic, so the step only rounds again what it has read
    one = torch.ones(1, dtype=torch.int32, device=DEVICE)
    pages = []
    for backend in (kernels, reference):
        memory, pool = new_pool(layer)
        pool[1] = 0
        backend.pack(layer, pool, one, one, dense)
        pages.append(memory.clone())
        step(backend, layer, pool, [(text, (1, 2), 1, [1])])
        pages.append(memory)
    assert torch.equal(pages[0], pages[2]) and torch.equal(pages[1], pages[3])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_device_draws_the_noise_of_its_own_heads(backend):
    format = replace(TIERS, rounding="stochastic")
    whole = layer_of("mamba2", format, device=DEVICE)
    second = layer_of("mamba2", format, (1, 5, 14, 1), DEVICE, first_head=1)
    dense = torch.randn(1, 2, 5, 14, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    one = torch.ones(1, dtype=torch.int32, device=DEVICE)
    found = []
    for layer, heads in ((whole, dense), (second, dense[:, 1:])):
        _, pool = new_pool(layer)
        backend.pack(layer, pool, one, one, heads)
        found.append(reference.read_page(layer, pool, 1, 2).decode()[:, -1])
    assert torch.equal(*found)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("format", "value"), [(TIERS, 1e9), (TIERS, torch.nan), (S16, 1e9), (replace(TIERS, window=4), torch.nan)], ids=str
)
def test_an_overflow_fails_its_own_sequence_at_once_and_for_good(backend, format, value):
    layer = layer_of("mamba2", format, (1, 3, 14, 1), DEVICE)
    healthy = text_of(layer, 3, seed=2)
    failing = text_of(layer, 3, seed=3)
    failing.values[1, 0] = value
    _, pool = new_pool(layer)
    first = step(backend, layer, pool, [(failing, (0, 2), 1, [1]), (healthy, (0, 2), 2, [2])])
    second = step(backend, layer, pool, [(failing, (2, 3), 1, [1]), (healthy, (2, 3), 2, [2])])
    assert first[0][-1].isnan().any() and second[0].isnan().any()
    assert relative_error(torch.cat([first[1], second[1]]), in_one_scan(layer, healthy)[0]) < TOLERANCE


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("value", [1e9, torch.nan])
def test_packing_reports_an_overflow_and_leaves_a_page_that_shows_it(backend, value):
    layer = layer_of("mamba2", StateFormat(14, 0, 0), (1, 3, 14, 1), DEVICE)
    _, pool = new_pool(layer)
    dense = torch.ones(2, 1, 3, 14, device=DEVICE)
    dense[1, 0, 2, 5] = value
    pages = torch.tensor([1, 2], dtype=torch.int32, device=DEVICE)
    assert backend.pack(layer, pool, pages, pages, dense).isnan().any(1).tolist() == [False, True]
    assert backend.unpack(layer, pool, pages, pages).isfinite().flatten(1).all(1).tolist() == [True, False]


def test_tokens_in_16_bits_are_widened_before_any_arithmetic():
    layer = layer_of("delta", TIERS, (1, 3, 14, 1), DEVICE)
    text = text_of(layer, 3, seed=2, dtype=torch.float16)
    found = [step(backend, layer, new_pool(layer)[1], [(text, (0, 3), 1, [1])])[0] for backend in (kernels, reference)]
    assert found[0].dtype == torch.float16
    torch.testing.assert_close(*found)


class Operations(TorchDispatchMode):
    """Lists what torch would launch."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.__name__:
            self.names.append(operation.__name__)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("columns", [1, 3])
def test_a_decode_step_is_one_launch_and_never_asks_the_device(monkeypatch, case, columns):
    """Tensors on the meta device have no values, so whatever waited for one would raise."""
    rule, format, options = CASES[case]
    layer = layer_of(rule, format, device="meta", **options)
    launched = []
    monkeypatch.setattr(kernels, "launch", lambda kernel, *_: launched.append(kernel))
    tokens, sequences = batch_of([(text_of(layer, 9, seed=0), (4, 4 + columns), 1, [1, 2, 3][:columns])], columns)
    arguments = (layer, weights_of(layer), tokens, sequences, new_pool(layer)[1], torch.empty_like(tokens.values))
    kernels.scan(*arguments)
    with Operations() as others:
        kernels.scan(*arguments)
    assert launched == [kernels.kernels.scan] * 2
    assert bool(others.names) == bool(format.noisy or (format.window and columns > 1))


@pytest.mark.slow
def test_the_kernels_compile_for_real_gpus(tmp_path):
    builds = compiled_by("compile_pool", cache=tmp_path)
    assert builds and all([each["kernel"] for each in build] == ["scan", "unpack", "pack"] for build in builds)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Qwen3.5-27B", "Nemotron-3-Nano"])
def test_one_lean_kernel_serves_every_step_and_every_budget_of_a_large_model(model, tmp_path):
    one, *others = compiled_by("compile_pool", model, cache=tmp_path)
    assert one["registers"] <= 128 and one["spilled"] == 0 and one["barriers"] <= 1
    assert others == [one, one]


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the interpreter counts the bytes")
def test_a_step_moves_little_more_than_the_packed_state():
    from tests.kernels.costs import bytes_in_a_batch, published_layer  # it needs Triton

    layer = published_layer("Qwen3.5-27B", heads=3)
    assert 2 * layer.page_bytes < bytes_in_a_batch(layer) <= 1.2 * 2 * layer.page_bytes
