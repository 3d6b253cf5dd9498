"""The adapter and calibration files of the published Resurface experiments."""

from pathlib import Path
from typing import Any

from recall.errors import InputError
from recall.models.adapter import Adapter
from recall.models.base import Base
from recall.models.variant import Variant
from recall.models.weight_files import only_tensors, read_torch_file
from recall.provenance.hashing import file_sha256
from recall.state.formats import StateFormat
from recall.state.tables import checked_tables

ADAPTER_FORMAT = "MAMBA2_POST_D_RESURFACE_FP16_V1"
CALIBRATION_FORMAT = "MAMBA2_QUANT_FIRST_CALIBRATION_V1"


def _expect(entries: Any, key: str, expected: Any, path: Path) -> None:
    found = entries.get(key) if isinstance(entries, dict) else None
    if not isinstance(found, type(expected)) or found != expected:
        raise InputError(f"{path}: {key} is {found!r}, where {expected!r} is needed")


class Published:
    """Opening checks that the two files belong together; `variant` that they belong to the base."""

    def __init__(self, adapter: Path, calibration: Path) -> None:
        self.adapter_path, self.calibration_path = adapter, calibration
        self.adapter, self.calibration = read_torch_file(adapter), read_torch_file(calibration)
        _expect(self.adapter, "format", ADAPTER_FORMAT, adapter)
        _expect(self.adapter, "gate_mode", "soft", adapter)
        _expect(self.calibration, "format", CALIBRATION_FORMAT, calibration)
        _expect(self.adapter.get("binding"), "calibration_sha256", file_sha256(calibration), adapter)

    def variant(self, base: Base, format: StateFormat) -> Variant:
        g, path = base.model.geometry, self.adapter_path
        weights = base.weights_sha256
        _expect(self.adapter["binding"], "source_checkpoint_sha256", weights, path)
        _expect(self.adapter["binding"], "tokenizer_sha256", base.tokenizer_sha256, path)
        _expect(self.calibration, "source_sha256", weights, self.calibration_path)
        layers = self.adapter.get("geometry")
        if not isinstance(layers, list | tuple) or len(layers) != g.layers:
            raise InputError(f"{path}: geometry does not list the base's {g.layers} layers")
        for layer in layers:
            for key, size in (("width", g.d_model), ("heads", g.heads), ("head_dim", g.head_dim)):
                _expect(layer, key, size, path)
        tables = checked_tables(self.calibration.get("permutations"), g.table_shape, str(self.calibration_path))
        tensors = only_tensors(self.adapter.get("tensors") or {}, path)
        return Variant(format, tables, Adapter.frozen(g, tensors, str(path)))
