"""`recall.wrap` and `recall.unwrap`: a packed state in the user's own transformers model."""

import os
import uuid
import warnings
from dataclasses import asdict, dataclass, field
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from recall import arguments
from recall.errors import InputError, NumericalError
from recall.exports.export import MANIFEST, base_fingerprint, find_export, open_export, read_variant, require_format
from recall.exports.manifest import ExportManifest
from recall.exports.releases import RELEASES, never_quantized, passed_check, read_checks, refuse_unchecked
from recall.files.quantization import quantization_of
from recall.files.source import Source
from recall.kernels.cpu.launch import untraced
from recall.models.base import stored_sha256
from recall.models.fingerprint import Fingerprint
from recall.models.hf.families import Parts, find_parts, transformers
from recall.models.hf.hooks import Keywords, attach
from recall.models.hf.passes import PASS, Pass
from recall.models.hf.selfcheck import check_against_stock
from recall.models.hf.shape import recurrent_sizes
from recall.models.hf.step_products import StepProducts
from recall.models.hf.weights import align, has_trained_peft, is_quantized, text_tensors
from recall.models.modes import default_modes
from recall.models.overflow import SequenceOverflowError
from recall.models.placement.tensors import module_tensors
from recall.models.variant import Variant, uncalibrated
from recall.provenance.binding import describe, differences
from recall.provenance.hashing import data_sha256
from recall.serving import stock_generate
from recall.serving.overflows import named, report_overflow
from recall.state.formats import StateFormat
from recall.state.presets import resolve

Stock = TypeVar("Stock", bound=nn.Module)

_WRAPPING = "_recall_wrapping"  # the attribute of a wrapped decoder
_CPU = torch.device("cpu")


@dataclass
class _Wrapping:
    """What `wrap` added to a model. It is no submodule, so the model's parameters and state dict are unchanged."""

    variants: dict[torch.device, Variant]  # copied to each device as a layer there first asks for it
    variant_stamp: str
    handles: list[RemovableHandle | StepProducts] = field(default_factory=list)
    own_forward: Any = None  # what the decoder had in place of its class's, as accelerate gives it one
    had_kernels: list[Any] = field(default_factory=list)  # the models whose hub kernels were turned off
    weights_stamp: str | None = None  # taken at the first pass, and again after training
    training: bool = False  # as the decoder was in the latest pass

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model may be given other weights."""
        return vars(self) | {"weights_stamp": None}

    def _stamp(self, decoder: nn.Module) -> str:
        """Returns what marks a cache as this model's: the same in any model of the same weights and variant."""
        if self.weights_stamp is None or (self.training and not decoder.training):
            self.weights_stamp = _weights_stamp(decoder)
        self.training = decoder.training
        return self.variant_stamp + self.weights_stamp

    def variant_on(self, device: torch.device) -> Variant:
        if device not in self.variants:
            self.variants[device] = self.variants[_CPU].to(device)
        return self.variants[device]

    @untraced
    def begin(self, decoder: Any, args: tuple[Any, ...], kwargs: Keywords) -> tuple[tuple[Any, ...], Keywords]:
        rest = {name: value for name, value in kwargs.items() if name != "prompt_end"}
        prompt_length = stock_generate.prompt_length.get()
        whole = Pass(
            self.variant_on,
            self._stamp(decoder),
            prompt_end=kwargs.get("prompt_end", prompt_length),
            padded_prompt=True,
            generating=prompt_length is not None,
            on_overflow=_keep_healthy_sequences,
        )
        return args, rest | {PASS: whole}


def _weights_stamp(decoder: nn.Module) -> str:
    """Quantized or sharded tensors are of kinds that cannot be summed, so such a model accepts only its own caches."""
    if any(type(x) is not nn.Parameter or not x.numel() for x in decoder.parameters()):
        return uuid.uuid4().hex
    return Fingerprint.of(module_tensors(decoder.named_modules())).values


def _keep_healthy_sequences(overflow: SequenceOverflowError, hidden: Tensor) -> None:
    """Puts NaN in the output of the sequences that failed. With gradients it raises: NaN would reach every weight."""
    if overflow.rows and hidden.requires_grad:
        raise NumericalError(f"{named('row', overflow.rows)} failed: {overflow}") from None
    report_overflow(
        "row", overflow.rows, len(hidden), str(overflow), "so the logits there are NaN, and generate ends it"
    )
    hidden.detach().copy_(overflow.hidden)


def _generators(model: nn.Module, parts: Parts) -> list[Any]:
    """Returns transformers' own models around the decoder that can generate. A holder, as PEFT's, calls those."""
    kind = transformers().GenerationMixin
    return [x for x in model.modules() if isinstance(x, kind) and parts.decoder in x.modules()]


def _without_hub_kernels(model: nn.Module, parts: Parts) -> list[Any]:
    """Turns off the kernels that transformers takes from the hub by default, and returns the models that had them.

    Jobs run without them, so an export was neither made nor scored with them, and one may replace a whole mixer.
    """
    kind = transformers().PreTrainedModel
    holders: list[Any] = [x for x in model.modules() if isinstance(x, kind) and parts.decoder in x.modules()]
    holders = [holder for holder in holders if holder.use_kernels]
    for holder in holders:
        holder.use_kernels = False
    return holders


def _warn_of_saving(*_: Any) -> None:
    warnings.warn(
        "a state dict, as save_pretrained writes it, holds the weights only; call recall.wrap again after loading it",
        stacklevel=2,
    )


def _loaded_from(model: Any) -> Source | None:
    config = getattr(model, "config", None)
    try:
        return Source(getattr(config, "name_or_path", ""), getattr(config, "_commit_hash", None))
    except InputError:
        return None


def _is_recorded(found: Fingerprint, recorded: dict[str, Any], folder: Path) -> bool:
    return Fingerprint.parse(recorded, str(folder / RELEASES)).compare(found) != "other weights"


def _require_checked_release(model: Any, parts: Parts, folder: Path, manifest: ExportManifest) -> None:
    """Each kernel lays quantized tensors out in its own way, so they are known by the files that they came from."""
    source = _loaded_from(model)
    if source is None or refuse_unchecked(folder, manifest, source) is None:
        raise InputError(
            f"this {type(model).__name__} has quantized weights that are in no folder or repository, so no check "
            f"of {folder} covers them; save it, run +experiment=check_release on that folder, and load it from there"
        )
    sha256 = stored_sha256(source)
    if sha256 == manifest.base.sha256:  # the export was made on the release itself
        return
    check = passed_check(folder, manifest, source.name, sha256)
    recurrence = Fingerprint.of(never_quantized(text_tensors(parts.decoder, model.get_output_embeddings())))
    if not _is_recorded(recurrence, check.recurrence_fingerprint, folder):
        raise InputError(f"this {type(model).__name__} has changed since it was loaded from {source.name}")


def _require_weights(model: Any, parts: Parts, folder: Path, manifest: ExportManifest) -> None:
    """Accepts the floats of the base, and those of a checked release, as transformers expands one on a CPU."""
    found = Fingerprint.of(text_tensors(parts.decoder, model.get_output_embeddings()))
    verdict = base_fingerprint(folder, manifest).compare(found)
    if verdict == "other weights":
        passed = [check.fingerprint for check in read_checks(folder, manifest) if check.failure is None]
        if not any(_is_recorded(found, each, folder) for each in passed):
            raise InputError(
                f"{folder} was made for other weights than this {type(model).__name__}'s: those of "
                f"{manifest.base.source or 'its base'}. A release of those must first pass +experiment=check_release"
            )
    elif verdict == "another type":
        source = _loaded_from(model)
        if source is not None and quantization_of(source) is not None:  # FP8 keeps all that this verdict looks at
            _require_checked_release(model, parts, folder, manifest)
            return
        warnings.warn(
            f"{folder} was made for these weights in another dtype, so results will differ a little from its report",
            stacklevel=5,
        )


def _require_made_for(model: Any, parts: Parts, folder: Path, manifest: ExportManifest) -> None:
    name = type(model).__name__
    sizes = recurrent_sizes(parts)
    changes = differences({key: manifest.geometry[key] for key in sizes}, sizes)
    if changes:
        raise InputError(f"{folder} was made for a model of another shape than this {name}: {describe(changes)}")
    if model.get_output_embeddings() is None:
        raise InputError(f"this {name} has no output head to match with {folder}; load it with its causal class")
    if is_quantized(model):
        _require_checked_release(model, parts, folder, manifest)
    else:
        _require_weights(model, parts, folder, manifest)
    if has_trained_peft(model):
        warnings.warn(
            f"{folder} was made for this model's base, so its report says nothing of the PEFT adapter on top",
            stacklevel=4,
        )


def _export_folder(name: str, revision: str | None) -> Path:
    try:
        place = Source(name, revision)
    except InputError:
        place = None
    folder = None if place is None else find_export(place)
    if folder is not None:
        return folder
    manifests = sorted(place.folder.glob(f"*/**/{MANIFEST}")) if place and place.folder else []
    inside = ", ".join(str(manifest.parent) for manifest in manifests)
    hint = f"choose one of {inside}" if inside else "for a format alone, pass state="
    message = f"{name} is not the folder of an export or a calibration, nor the hub id of one; {hint}"
    raise InputError(message) if place is None else place.lacks(MANIFEST, message)


def _from_export(model: Any, parts: Parts, folder: Path, state: str | StateFormat | None) -> tuple[Variant, str]:
    manifest = open_export(folder)
    variant = read_variant(folder, manifest, _CPU)
    if variant.lora is not None:
        raise InputError(f"{folder} holds a LoRA, which only recall.load applies")
    require_format(folder, variant, state, manifest.shape.state_size)
    _require_made_for(model, parts, folder, manifest)
    return variant, data_sha256([manifest.state, manifest.layers, manifest.files])


def wrap(
    model: Stock,
    export: str | os.PathLike[str] | None = None,
    *,
    state: str | StateFormat | None = None,
    revision: str | None = None,
) -> Stock:
    """Makes a transformers model keep its recurrent state packed, and returns the same object.

    `export` is an `export/` or `calibration/` folder, or a hub id at `revision`, that was made for this model's
    weights, or has been checked on them. Without one, `state` is a preset's name or a `StateFormat`, "s16" by default.
    A new wrapping replaces an earlier one.
    """
    parts = find_parts(model)
    if export is None:
        sizes = recurrent_sizes(parts)
        format = resolve("s16" if state is None else state, sizes["state_size"], parts.rule)
        variant = uncalibrated(format, (sizes["layers"], sizes["groups"], sizes["state_size"]), _CPU)
        stamp = data_sha256(asdict(format))
    else:
        folder = _export_folder(
            arguments.place("the export", export), revision and arguments.place("revision", revision)
        )
        variant, stamp = _from_export(model, parts, folder, state)
    with default_modes():
        check_against_stock(parts)
        align(model)
    unwrap(model)
    wrapping = _Wrapping({_CPU: variant}, stamp, had_kernels=_without_hub_kernels(model, parts))
    wrapping.handles += [
        parts.decoder.register_forward_pre_hook(wrapping.begin, with_kwargs=True),
        parts.decoder.register_state_dict_pre_hook(_warn_of_saving),
        *attach(parts),
        StepProducts.give(model),
    ]
    setattr(parts.decoder, _WRAPPING, wrapping)
    # torch.compile does not look at hooks before it reuses a stock model's graph, but it does look at `forward`.
    wrapping.own_forward = vars(parts.decoder).get("forward")
    parts.decoder.forward = update_wrapper(partial(_forward, parts.decoder.forward), parts.decoder.forward, (), ())
    for generator in _generators(model, parts):
        generator.generate = partial(stock_generate.generate, generator, vars(generator).get("generate"))
    return model


def _forward(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _put_back(module: nn.Module, name: str, own: Any) -> None:
    """Gives `module` its `own` method again, or else that of its class."""
    if own is None:
        delattr(module, name)
    else:
        setattr(module, name, own)


def unwrap(model: Stock) -> Stock:
    """Undoes `wrap`, if the model is wrapped, and returns the same object."""
    if not isinstance(model, nn.Module):
        raise InputError(f"a {type(model).__name__} is not a transformers model")
    for module in model.modules():
        wrapping = vars(module).pop(_WRAPPING, None)
        for handle in wrapping.handles if wrapping else ():
            handle.remove()
        for holder in wrapping.had_kernels if wrapping else ():
            holder.use_kernels = True
        if wrapping and getattr(module.forward, "func", None) is _forward:
            _put_back(module, "forward", wrapping.own_forward)
        generate: Any = vars(module).get("generate")
        if getattr(generate, "func", None) is stock_generate.generate:
            _put_back(module, "generate", generate.args[1])
    return model
