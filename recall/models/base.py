"""A frozen base: weights, tokenizer and their hashes, loaded strictly from any supported format."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from recall.errors import InputError
from recall.models.gpt.model import GPT_MANIFEST
from recall.models.interface import RecurrentModel
from recall.models.mamba2.loaders import huggingface, megatron, state_spaces
from recall.models.mamba2.loaders.layout import EMBEDDING, HEAD, Layout
from recall.models.mamba2.model import Mamba2
from recall.models.source import Source
from recall.models.tensors import assign, check_names_and_shapes
from recall.models.tokenizer import Tokenizer, open_tokenizer
from recall.models.weight_files import read_json
from recall.provenance.hashing import data_sha256, file_sha256, joint_sha256

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Base:
    """Not a module, so that neither Lightning nor DDP moves, copies or saves the weights."""

    model: RecurrentModel
    tokenizer: Tokenizer
    eos: tuple[int, ...]
    origin: dict[str, str | None]  # the arguments that load it again
    weight_files: dict[Path, str]  # by SHA-256, as found when loading
    tokenizer_file: Path
    tokenizer_sha256: str

    @property
    def sha256(self) -> str:
        """Of the geometry and the weight files: the same wherever the folder lies."""
        return data_sha256([asdict(self.model.geometry), list(self.weight_files.values())])

    @property
    def weights_sha256(self) -> str:
        return joint_sha256(self.weight_files.values())

    @property
    def files(self) -> dict[Path, str]:
        return {**self.weight_files, self.tokenizer_file: self.tokenizer_sha256}


def describe(source: Source) -> Layout:
    """Recognises the format and reads the geometry, but no weights."""
    if path := source.find("config.json"):
        options = read_json(path)
        reader = state_spaces if "d_model" in options and "model_type" not in options else huggingface
        return reader.layout(source, options, path)
    if path := source.find(megatron.CHECKPOINT):
        return megatron.layout(source, path)
    if source.folder is not None and (source.folder / GPT_MANIFEST).exists():
        raise InputError(f"{source.name} is a GPT, which has no recurrent state; only timed_continue takes its run")
    if source.folder is not None and (inside := sorted(source.folder.glob("*/export/config.json"))):
        raise InputError(f"{source.name} is a run; the base that it trained is in {inside[-1].parent}")
    raise InputError(f"{source.name} is not a model: it has neither config.json nor {megatron.CHECKPOINT}")


def checked_device(device: str | torch.device) -> torch.device:
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"unknown device {device!r}; use cpu or cuda") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"the device {device} is not supported; use cpu or cuda")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"a GPU was asked for ({device}), but torch finds {torch.cuda.device_count()}")
    return device


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    """The type of projections and activations. A CPU is many times slower in anything but FP32."""
    if name == "auto":
        return torch.float32 if device.type == "cpu" else torch.float16
    if name not in DTYPES:
        raise InputError(f"unknown dtype {name!r}; choose auto, {', '.join(DTYPES)}")
    return DTYPES[name]


def find_tokenizer(name: str) -> tuple[Path, str]:
    """From a file, or a folder or hub id that has a tokenizer.json. Also returns a name that works from anywhere."""
    if Path(name).is_file():
        return Path(name).absolute(), str(Path(name).absolute())
    place = Source(name)
    return place.require("tokenizer.json"), place.name


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    eos: tuple[int, ...]
    file: Path
    replacement: str | None


def open_vocabulary(layout: Layout, tokenizer: str | None) -> Vocabulary:
    """`tokenizer` replaces the base's own."""
    file, name = (layout.tokenizer(), None) if tokenizer is None else find_tokenizer(tokenizer)
    text = open_tokenizer(file)
    if text.size > layout.geometry.vocabulary:
        raise InputError(f"{file} has {text.size} tokens, more than the model's {layout.geometry.vocabulary}")
    eos = layout.eos if layout.eos is not None and tokenizer is None else (text.eos,)
    return Vocabulary(text, tuple(token for token in eos if token is not None), file, name)


def load_base(source: Source, device: torch.device, dtype: str = "auto", tokenizer: str | None = None) -> Base:
    layout = describe(source)
    words = open_vocabulary(layout, tokenizer)
    model, paths = _load_weights(layout, source.name, device, compute_dtype(dtype, device))
    return Base(
        model,
        words.tokenizer,
        words.eos,
        origin={"source": source.name, "revision": source.revision, "tokenizer": words.replacement},
        weight_files={path: file_sha256(path) for path in paths},
        tokenizer_file=words.file,
        tokenizer_sha256=file_sha256(words.file),
    )


def _load_weights(layout: Layout, name: str, device: torch.device, dtype: torch.dtype) -> tuple[Mamba2, list[Path]]:
    with torch.device("meta"):
        model = Mamba2(layout.geometry, layout.head_bias)
    stored, paths = layout.read()
    head, embedding = layout.stored_name(HEAD), layout.stored_name(EMBEDDING)
    if layout.geometry.tied and {head, embedding} <= stored.keys():
        copy = stored.pop(head)
        if not (copy.is_set_to(stored[embedding]) or torch.equal(copy, stored[embedding])):
            raise InputError(f"{name}: the config ties the embeddings, but {head} differs from {embedding}")
    expected = model.state_dict()
    check_names_and_shapes({layout.stored_name(key): value for key, value in expected.items()}, stored, name)

    def convert(key: str) -> Tensor:
        """A tensor that already has its type and device stays a view of the mapped file."""
        tensor = stored[layout.stored_name(key)]
        if tensor.dtype not in DTYPES.values():
            raise InputError(f"{name}: {layout.stored_name(key)} is {tensor.dtype}, not FP32, FP16 or BF16")
        tensor = tensor.detach().to(device, dtype if model.in_compute_type(key) else torch.float32).contiguous()
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise InputError(f"{name}: {layout.stored_name(key)} is not finite as {tensor.dtype}")
        return tensor

    assign(model, {key: convert(key) for key in expected}, name)
    return model, paths
