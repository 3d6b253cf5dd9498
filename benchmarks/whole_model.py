"""Whole models as users hold them, against builds of llama.cpp on the same weights and threads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import gguf_files
from benchmarks.floor import fastest_read
from benchmarks.layers import plain_variant
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.race import TOLERANCE, Race, Work, require_agreement
from recall.files.source import Source
from recall.files.tensors import DTYPES
from recall.jobs.settings import LlamaCppSettings, QwenSizes
from recall.models.base import describe, load_base, open_vocabulary
from recall.models.hf.families import quietly, transformers
from recall.models.hf.model import Hybrid
from recall.models.mamba2.geometry import Geometry
from recall.models.mamba2.initialization import fresh_model
from recall.models.mamba2.model import Mamba2
from recall.models.variant import EXACT
from recall.provenance.documents import Document
from recall.reports.tables import Table
from recall.serving.deployed import Model
from recall.state.formats import StateFormat
from recall.text.tokenizer import Tokenizer

PEER, FLOOR = "llama.cpp", "reading the weights"
_TOLERANCES = {"float32": TOLERANCE, "bfloat16": 3e-2}  # with BF16 weights, llama.cpp rounds what they multiply
_HYBRID_TOLERANCE = 2e-3  # llama.cpp keeps the keys and values of attention in FP16
_TEXT = "Both read this text, and must agree on what follows it."
_FILE = "model.gguf"
_DECODED = 32  # tokens in a turn, over the batch


class Subject(NamedTuple):
    """A model with random weights that both sides run."""

    title: str
    checked: str  # what the check of its agreement is called
    state_size: int
    tolerance: float
    write: Callable[[Path], None]  # fills a new folder with a checkpoint and with llama.cpp's file


def _tokenizer() -> Tokenizer:
    return open_vocabulary(describe(Source("bundled")), None).tokenizer


def _write_mamba2(geometry: Geometry, dtype: str, folder: Path) -> None:
    model = fresh_model(geometry, 0, "plain", []).requires_grad_(False)
    folder.mkdir(parents=True)
    gguf_files.write_mamba2(folder / _FILE, model, DTYPES[dtype])
    for name, parameter in model.named_parameters():
        if Mamba2.in_compute_type(name):
            parameter.data = parameter.to(DTYPES[dtype])
    model.save(folder, _tokenizer())


def random_qwen(sizes: QwenSizes) -> Any:
    config = transformers().Qwen3_5TextConfig(
        num_hidden_layers=sizes.layers,
        hidden_size=sizes.d_model,
        intermediate_size=sizes.mlp,
        linear_num_key_heads=sizes.heads,
        linear_num_value_heads=sizes.heads,
        linear_key_head_dim=sizes.head_dim,
        linear_value_head_dim=sizes.head_dim,
        num_attention_heads=sizes.query_heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.attention_dim,
        vocab_size=sizes.vocabulary,
        tie_word_embeddings=True,
    )
    with torch.random.fork_rng(devices=[]), quietly():
        torch.manual_seed(0)
        return transformers().Qwen3_5ForCausalLM(config).requires_grad_(False).eval()


def _write_qwen(sizes: QwenSizes, folder: Path) -> None:
    stock = random_qwen(sizes)
    folder.mkdir(parents=True)
    gguf_files.write_qwen(folder / _FILE, stock)
    Hybrid(stock).save(folder, _tokenizer())


def mamba2(geometry: Geometry, dtype: str) -> Subject:
    write = partial(_write_mamba2, geometry, dtype)
    return Subject(f"whole model in {dtype}", f"in {dtype}", geometry.state_size, _TOLERANCES[dtype], write)


def qwen(sizes: QwenSizes) -> Subject:
    """It has FP32 weights alone, because on a CPU Recall widens a hybrid's as it loads them."""
    write = partial(_write_qwen, sizes)
    return Subject("whole hybrid in float32", "on the hybrid", sizes.head_dim, _HYBRID_TOLERANCE, write)


def subjects(options: LlamaCppSettings) -> list[Subject]:
    pure = [mamba2(options.geometry, dtype) for dtype in options.dtypes]
    return pure if options.hybrid is None else [*pure, qwen(options.hybrid)]


class WholeModel:
    """The files of a `Subject`, opened by both sides. Recall opens its own as `recall.load` would."""

    def __init__(
        self, folder: Path, subject: Subject, format_of: Callable[..., StateFormat], builds: dict[str, LlamaCpp]
    ) -> None:
        self.base = load_base(Source(folder), torch.device("cpu"), own_sums=True)
        g = self.base.model.geometry
        self.format = format_of(g.heads, g.state_size)
        self.subject, self.builds, self.file = subject, builds, folder / _FILE

    def _model(self, format: StateFormat) -> Model:
        return Model(self.base, plain_variant(self.base.model, format))

    def agreement(self, name: str) -> float:
        """Holds the logits of the exact state to those of one build, since llama.cpp has no other state."""
        ids, theirs = self.builds[name].logits(self.file, _TEXT)
        ours = Model(self.base, EXACT).logits(ids[None])[0, -1]
        return require_agreement(f"Recall and {name}", ours, theirs, self.subject.tolerance)

    def races(self, tokens: int, options: LlamaCppSettings) -> Iterator[Race]:
        """Both sides compute the logits of a prompt's last token, and of every token that they decode.

        Recall reads the prompt as it does in a server: exactly, and with one rounding at its end.
        """
        read = fastest_read(sum(x.nbytes for x in self.base.model.parameters()))
        ids = torch.randint(self.base.tokenizer.size, (tokens,), generator=torch.Generator().manual_seed(0))
        pieces = sorted({min(piece, tokens) for piece in options.pieces})

        def prefill(build: LlamaCpp) -> Callable[[], float]:
            seconds = partial(build.prefill_seconds, self.file, tokens)
            return partial(seconds, min(pieces, key=seconds) if pieces[1:] else pieces[0])

        ours = partial(self._model(replace(self.format, exact_prompt=True)).generate, [ids.tolist()], 1)
        yield self._race(f"prefill {tokens}", tokens, ours, list(map(prefill, self.builds.values())), read)
        model = self._model(self.format)
        for batch in options.batches:
            window = self.format.window or 1  # a turn holds whole windows, whose last tokens cost more
            steps = -(-max(_DECODED // batch, 2) // window) * window
            step = partial(model.logits, ids[torch.arange(batch) % tokens, None], model.new_cache(batch))
            theirs = [partial(build.decoding_seconds, self.file, batch, steps) for build in self.builds.values()]
            yield self._race(f"decode {batch}", batch * steps, _repeated(step, steps), theirs, _repeated(read, steps))

    def _race(self, title: str, tokens: int, ours: Work, theirs: Sequence[Callable[[], float]], floor: Work) -> Race:
        rivals, against = {FLOOR: floor, "Recall": ours}, {"Recall": [*self.builds, FLOOR]}
        peers = dict(zip(self.builds, theirs, strict=True))
        return Race(f"{self.subject.title}, {title}", rivals, against, self_timed=peers, tokens=tokens)


def _repeated(work: Work, times: int) -> Work:
    def repeat() -> None:
        for _ in range(times):
            work()

    return repeat


def speed_table(versions: dict[str, str | None], timings: list[Document]) -> Table:
    """The multiple in each row is of the build that is fastest there."""
    builds = [name for name in versions if name.startswith(PEER)]
    rows, by_name = [], {(row["race"], row["work"]): row for row in timings}
    for ours in (row for row in timings if row["work"] == "Recall" and FLOOR in row["ratios"]):
        speeds = [f"{by_name[ours['race'], name]['tokens_a_second']:,.1f}" for name in ("Recall", *builds, FLOOR)]
        peer = max(builds, key=ours["ratios"].get)
        multiples = [theirs / own for theirs, own in zip(by_name[ours["race"], peer]["ms"], ours["ms"], strict=True)]
        spread = f"{min(multiples):.2f} to {max(multiples):.2f}"
        rows.append([ours["race"], *speeds, f"{1 / ours['ratios'][peer]:.2f}", spread])
    title = "Tokens a second, beside " + "; ".join(f"{name} {versions[name]}" for name in builds)
    return Table(title, ["work", "Recall", *builds, FLOOR, "multiple", "by round"], rows)
