"""Recall on pretend GPUs, which catch a tensor on the wrong device, and count launches and waits."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import recall
from recall import StateFormat
from recall.exports.export import write_export
from recall.files.source import Source
from recall.kernels.pool import reference
from recall.kernels.pool.interface import backend_for
from recall.models.base import load_base
from recall.models.variant import Variant
from tests.helpers import relative_error, report
from tests.kernels import pools
from tests.kernels.cases import MAKERS, with_gradients
from tests.models.hf import tiny
from tests.pretend import WrongDeviceError, pretend_gpus
from tests.releases import release

pytest.importorskip("triton", reason="Triton is built for Linux only")
pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real one"),
    pytest.mark.filterwarnings("ignore:.*encountered:RuntimeWarning", "ignore:no calibration tables"),
]

BY_HEAD = StateFormat(heads=(((3, 5), (2, 16), (6, 2)), ()), size=14)
ON_GPU = ("trainer.accelerator=gpu", "model.dtype=float32")
BUDGET = ("state.bits=4", "calibration.cases=2", "calibration.long=0", "data.prompt_piece=16", "evaluation.long=null")


def _backward_with_a_host_tensor():
    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * torch.ones(2))

    Wrong.apply(torch.ones(2, device="cuda", requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(2),
        lambda x: x + x.to("cuda:1"),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.stack([x.sum(), torch.ones(())]),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x[:1].exp().numpy(),
        lambda x: torch.randn(2, device=x.device, generator=torch.Generator()),
        lambda x: x.long() @ x.long(),
        lambda x: _backward_with_a_host_tensor(),
    ],
)
def test_it_refuses_what_cuda_refuses(fault):
    with pretend_gpus(), pytest.raises(WrongDeviceError):
        fault(torch.ones(2, device="cuda"))


def test_it_allows_what_cuda_allows_and_counts():
    with pretend_gpus() as gpus:
        leaf = torch.ones(2, requires_grad=True)
        x = leaf.to("cuda")
        with gpus.counting() as counts:
            y = (x[torch.tensor([1, 0])] * torch.tensor(3.0)).view(2, 1)
            assert y.device == torch.device("cuda:0") and y.tolist() == [[3], [3]] and y.any()
        y.sum().backward()
        assert leaf.grad.is_cpu and leaf.grad.numpy().tolist() == [3, 3]
    assert (counts.launches.total(), counts.waits.total()) == (3, 2)


def test_it_finds_a_fault_that_is_planted_in_recall(base_folder, monkeypatch):
    monkeypatch.setattr("recall.models.mamba2.cache.new_clock", lambda *_: torch.zeros(1, 2, dtype=torch.int32))
    with pretend_gpus(), pytest.raises(WrongDeviceError):
        recall.load(base_folder, StateFormat(32, 0, 0, exact_prompt=True), "cuda").generate(["a"], max_new_tokens=2)


def _served(export):
    """Uses all that a loaded model offers."""
    model = recall.load(export, device="cuda")
    cache = model.prefill("The first words")
    cache.save("prefix.cache")
    both = model.join([model.load_cache("prefix.cache"), model.prefill("Others")])
    model.generate(["a", "b c"], cache=both.select([1, 0]), max_new_tokens=3, temperature=1.0)
    return model.generate(["one", "two and three and four"], max_new_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("family", [None, "qwen3_5_moe_text"])
def test_a_budget_is_calibrated_trained_on_scored_and_served(family, tiny_arguments, hybrid_folder, recall_cli):
    base = [] if family is None else [f"model.source={hybrid_folder(family)}"]
    short = ["stages.resurface.updates=2", "evaluation.windows=1", "data.cases.confirm.samples=1"]
    job = tiny_arguments("+experiment=resurface", *BUDGET, *ON_GPU, *base, *short, "training.recompute=true", "out=run")
    with pretend_gpus():
        recall_cli(*job).ok()
        texts = _served("run/resurface/export")
    assert texts == recall.load("run/resurface/export").generate(["one", "two and three and four"], max_new_tokens=3)
    binding = report(Path("run"))["binding"]
    assert (binding["numerics.device"], binding["state.exact_prompt"]) == ("cuda", True)
    assert binding.get("numerics.kernels") == (family and "attention sdpa, experts grouped_mm, hub off")


def test_a_release_is_checked(finished, base_folder, corpus, recall_cli):
    export = shutil.copytree(finished / "calibration", "export")
    given = [f"run={export}", f"release={release(base_folder, 'release')}", f"data.prose={corpus}", "threads=1"]
    with pretend_gpus():
        recall_cli("+experiment=check_release", *given, *ON_GPU).ok()
    assert json.loads(Path("export/releases.json").read_text())["checks"][0]["device"] == "cuda"


@pytest.mark.parametrize("name", tiny.ONE_OF_EACH_RULE)
@torch.no_grad()
def test_a_wrapped_model_generates_what_it_does_on_the_host(name):
    format = StateFormat(4, 8, 4, refit=True, exact_prompt=True, window=3)
    inputs, _ = tiny.left_padded(tiny.tokens(2, 6), [0, 2])

    def generated(device):
        model = recall.wrap(tiny.build(name).to(device), state=format)
        given = {key: inputs[key].to(device) for key in ("input_ids", "attention_mask")}
        return model.generate(**given, max_new_tokens=4, num_beams=2).tolist()

    with pretend_gpus():
        found = generated("cuda:1")
    assert found == generated("cpu")


@pytest.mark.parametrize("rule", MAKERS)
def test_a_triton_scan_and_its_backward_keep_to_their_device(rule):
    given = MAKERS[rule](1, 3, 2, 2, 1, 14)
    format = replace(BY_HEAD, window=2, exact_prompt=True)
    with pretend_gpus(interpreted=True):
        _, found = with_gradients([x.to("cuda:1") for x in given], format, None, "auto", prompt_end=2)
    _, expected = with_gradients(given, format, None, "reference", prompt_end=2)
    assert all(relative_error(a, b) < 1e-5 for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("rule", "format", "matrices"),
    [("mamba2", StateFormat(3, 9, 2, window=3, rounding="stochastic"), True), ("delta", BY_HEAD, False)],
)
def test_the_pools_kernels_keep_to_their_device_and_never_wait(rule, format, matrices):
    def run(device, backend, counting):
        layer = pools.layer_of(rule, format, device=device, matrices=matrices)
        weights = pools.weights_of(layer)
        _, pool = pools.new_pool(layer)
        text = pools.text_of(layer, 3, 0)
        [first] = pools.step(backend, layer, pool, [(text, (0, 2), 1, [1])])
        tokens, sequences = pools.batch_of([(text, (2, 3), 1, [1])])
        y = torch.empty_like(tokens.values)
        with counting() as counts:
            backend.scan(layer, weights, tokens, sequences, pool, y)
            dense = backend.unpack(layer, pool, sequences.sources, tokens.positions + 1)
            backend.pack(layer, pool, sequences.sources, tokens.positions, dense)
        return torch.cat([first, y]).cpu(), counts

    with pretend_gpus(interpreted=True) as gpus:
        found, counts = run("cuda:1", backend_for(torch.device("cuda")), gpus.counting)
    assert (counts.kernels, counts.waits) == ({"scan": 1, "unpack": 1, "pack": 1}, {})
    assert relative_error(found, run("cpu", reference, gpus.counting)[0]) < 1e-5


def _budget_export(base_folder, **options):
    """Tiers by head, a basis and an exact prompt, as a budget has them."""
    base = load_base(Source(base_folder), torch.device("cpu"))
    shape = base.model.geometry
    layers, G, N = shape.table_shape
    tables = torch.eye(N).flip(0).expand(layers, G, 2, N, N)
    if shape.rule != "mamba2":
        tables = torch.stack([torch.arange(N).flip(0), torch.ones(N)]).expand(layers, G, 2, N)
    tiers = ((((4, 5), (8, 3)), *[()] * (shape.heads - 1)),) * layers
    format = StateFormat(heads=(), size=N, exact_prompt=True, **options)
    Path("export").mkdir()
    write_export(Path("export"), base, Variant(format, tables.half().contiguous(), None, tiers), {})
    return "export"


OF_STOCK = ("transformers", "models/hf/step_products.py")  # which passes a GPU's linear layers on to torch
OF_A_PASS = ("kernels/scan.py", "models/hf/hooks.py", "models/hf/model.py")  # and not of a layer
ONE_HEAD = {
    "qwen3_5_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    "bamba": {"hidden_size": 8, "mamba_n_heads": 1, "mamba_d_head": 16, "mamba_n_groups": 1},
    "mamba2": {"hidden_size": 8, "num_heads": 1, "head_dim": 16, "n_groups": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "launches"), [("qwen3_5_text", 2), ("bamba", 3)])
@torch.no_grad()
def test_a_hybrids_step_takes_two_kernels_a_layer_in_place_and_one_wait_in_all(name, launches):
    """Mamba-2's third launch adds the skip connection. The pass waits to learn of any overflow."""
    base = tiny.save(name, "base", **ONE_HEAD[name])
    export = _budget_export(base)
    ids = tiny.tokens(1, 4)
    expected = recall.load(export).logits(ids, prompt_end=2)[:, 3:]
    with pretend_gpus(interpreted=True) as gpus:
        ids = ids.cuda()
        loaded = recall.load(export, device="cuda", dtype="float32")
        cache = loaded.new_cache(1, prompt_end=2)
        stock = transformers.DynamicCache(config=transformers.AutoConfig.from_pretrained(base))
        wrapped = recall.wrap(transformers.AutoModelForCausalLM.from_pretrained(base).cuda(), export)
        model = loaded._base.model
        for stock_cache, logits in (
            (cache.stock, lambda piece: model.logits(model(piece, loaded._variant, cache).hidden)),
            (stock, lambda piece: wrapped(piece, cache=stock, prompt_end=2).logits),
        ):
            logits(ids[:, :2])
            logits(ids[:, 2:3])
            row = stock_cache.get_recurrent_state(0)
            with gpus.counting() as counts:
                found = logits(ids[:, 3:])
            assert counts.kernels == {"prepare": 2, "step": 2}
            assert sum(x for place, x in counts.launches.items() if place not in OF_STOCK + OF_A_PASS) == 2 * launches
            assert sum(counts.launches[place] for place in OF_A_PASS) <= 8
            assert counts.waits == {"kernels/scan.py": 1}
            assert stock_cache.get_recurrent_state(0) is row
            assert relative_error(found.cpu(), expected) < 1e-5


@pytest.mark.parametrize("window", [None, 3])
def test_a_pure_mamba2_steps_in_place_without_touching_a_fork(window):
    export = _budget_export(tiny.save("mamba2", "base", **ONE_HEAD["mamba2"]), window=window)
    ids = tiny.tokens(1, 5)
    expected = recall.load(export).logits(ids, prompt_end=1)
    with pretend_gpus(interpreted=True) as gpus:
        loaded = recall.load(export, device="cuda", dtype="float32")
        cache = loaded.new_cache(1, prompt_end=1)
        found = [loaded.logits(token, cache) for token in ids[:, :2].split(1, dim=1)]
        fork = cache.fork()
        found.append(loaded.logits(ids[:, 2:3], cache))
        codes = cache.layers[0].state.codes
        token = ids[:, 3:4].cuda()
        with gpus.counting() as counts, torch.no_grad():
            hidden = loaded._base.model(token, loaded._variant, cache).hidden
        assert cache.layers[0].state.codes is codes
        found += [loaded._base.model.logits(hidden), loaded.logits(ids[:, 2:], fork)[:, 2:]]
        found = torch.cat(found, dim=1).cpu()
    assert (counts.kernels, counts.waits.total()) == ({"prepare": 2, "step": 2}, 1)
    assert relative_error(found, expected) < 1e-4


def test_a_loaded_model_runs_in_a_jobs_deterministic_mode_and_puts_it_back(base_folder):
    seen = []
    for device in ("cuda", "cpu"):
        with pretend_gpus():
            model = recall.load(base_folder, device=device)
            norm = model._base.model.backbone.norm_f
            norm.register_forward_hook(lambda *_: seen.append(torch.are_deterministic_algorithms_enabled()))
            model.logits([[1, 2]])
            list(model.stream("a b", max_new_tokens=1))
        assert not torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory
    assert seen[:2] == [True, True] and not any(seen[2:]) and seen[2:]
