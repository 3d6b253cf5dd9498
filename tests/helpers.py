"""Small models, corpora and runs that the tests share."""

import json
import random
from dataclasses import replace
from pathlib import Path

import torch

from recall.models.adapter import Adapter
from recall.models.geometry import Geometry
from recall.models.initialization import fresh_model
from recall.provenance.documents import read_document, read_rows, write_manifest

ROOT = Path(__file__).parents[1]
GEOMETRY = Geometry(layers=2, d_model=32, heads=4, head_dim=16, state_size=32, groups=2, vocabulary=1320)
# The main job's whole path in about a second.
TINY = [
    "+experiment=resurface_more",
    "threads=1",
    "report_html=false",
    "data.window=128",
    "data.windows=6",
    "data.cases.train.samples=2",
    "data.cases.train.records=[2,4]",
    "data.cases.confirm.samples=2",
    "data.cases.confirm.records=[3]",
    "training.order.segment=32",
    "training.probe_tokens=8",
    "training.rate_multiplier=30",
    "training.scaler.growth_interval=5",
    "calibration.windows=2",
    "calibration.tokens=8",
    "stages.resurface.updates=6",
    "stages.resurface_more.updates=8",
    "stages.resurface_best.updates=5",
    "checkpoint.every=3",
    "evaluation.window=64",
    "evaluation.windows=3",
    "evaluation.drift=1",
    "evaluation.batch_size=5",
    "evaluation.max_new_tokens=3",
    "evaluation.statistics.draws=200",
]
TINY_PRETRAIN = [
    "+experiment=pretrain",
    "pretrain.geometry={layers:2,d_model:32,heads:4,head_dim:16,state_size:32,vocabulary:1320}",
    "pretrain.schedule.updates=8",
    "pretrain.schedule.warmup=2",
    "pretrain.mixture.prose_tokens=32",
    "pretrain.mixture.episode_tokens=100",
    "pretrain.mixture.last_records=6",
    "evaluation.samples=1",
    "data.cases.dev.records=[3]",
]


def prose(seed, paragraphs=6):
    rng = random.Random(seed)
    words = [a + b + c for a in "bdklmt" for b in "aeiou" for c in ("n", "r", "sh", "")]
    return "\n\n".join(" ".join(rng.choices(words, k=45)).capitalize() + "." for _ in range(paragraphs))


def random_model(seed=0, **changes):
    """Every parameter is away from its neutral value, so that none can be ignored unnoticed."""
    model = fresh_model(replace(GEOMETRY, **changes), seed, "plain", [])
    return _shaken(model, seed, 0.1).requires_grad_(False)


def random_adapter(geometry, seed=0):
    return _shaken(Adapter(geometry, -1.0), seed, 0.3)


def _shaken(module, seed, std):
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        parameter.data += std * torch.randn(parameter.shape, generator=generator)
    return module


def random_ids(batch, tokens, seed=0):
    return torch.randint(1000, (batch, tokens), generator=torch.Generator().manual_seed(seed))


def relative_error(found, expected):
    return float(((found - expected).norm() / expected.norm().clamp_min(1e-30)).detach())


def report(run):
    return json.loads((run / "report.json").read_text())


def journal(run, stage):
    return [{**row, "seconds": None} for row in read_rows(run / stage / "attempts.jsonl")]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def flip_byte(path, position=-3):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reseal(path, kind, edit=lambda document: None):
    """Edits a manifest and makes its seal and hashes right again, as a careful forger would."""
    document = read_document(path, kind)
    edit(document)
    write_manifest(path, kind, document, [path.parent / name for name in document.pop("files")])


def assert_same_result(run, expected):
    """The same tensors, logs (times aside), evidence and scores."""
    found, wanted = report(run), report(expected)
    assert found["complete"]
    for key in ("arms", "comparisons", "gates", "checks", "binding"):
        assert found[key] == wanted[key]
    for stage in wanted["stages"]:
        assert journal(run, stage) == journal(expected, stage)
    timed = ("attempts.jsonl", "stage.json", "report.html")
    ours, theirs = ({k: v for k, v in each["files"].items() if not k.endswith(timed)} for each in (found, wanted))
    assert ours == theirs


def execute_notebook(name):
    """Returns its names, and how many figures it drew."""
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    names = {}
    for cell in json.loads((ROOT / f"notebooks/{name}.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    figures = len(plt.get_fignums())
    plt.close("all")
    return names, figures
