"""`+experiment=import_adapter`: a published adapter and its calibration file become one of our exports."""

from dataclasses import replace
from pathlib import Path

from recall.display import say
from recall.errors import InputError
from recall.jobs.settings import Settings
from recall.models.export import MANIFEST, open_export, write_export
from recall.models.published import Published
from recall.provenance.hashing import file_sha256
from recall.runs.context import Context
from recall.runs.folder import open_run_folder
from recall.runs.inputs import open_base
from recall.runs.job import Job


def run(context: Context[Settings]) -> None:
    settings, files = context.settings, context.settings.published
    if files.adapter is None or files.calibration is None:
        raise InputError("give published.adapter=FILE and published.calibration=FILE")
    published = Published(Path(files.adapter).expanduser(), Path(files.calibration).expanduser())
    base = open_base(context)
    format = settings.state.format(base.model.geometry.state_size)
    if not format.tiered or format.by_head:
        raise InputError(f"a published calibration orders fixed tiers, and state={settings.state.name} has none")
    layers = settings.state.layer_sizes(base.model.geometry.state_size, base.model.geometry.layers)
    variant = replace(published.variant(base, format), layers=layers)
    binding = {
        "base": base.sha256,
        "tokenizer": base.tokenizer_sha256,
        "published.adapter": file_sha256(published.adapter_path),
        "published.calibration": file_sha256(published.calibration_path),
        "published.variant": str(published.adapter.get("variant")),
    }
    with open_run_folder(context, binding) as run_folder:
        for arm, name, stored in (
            ("quantized", "calibration", replace(variant, adapter=None)),
            ("imported", "export", variant),
        ):
            write_export(folder := run_folder.root / name, base, stored, binding)
            run_folder.keep(folder / MANIFEST, open_export(folder))
            run_folder.exports[arm] = name
        run_folder.finish()
        say(f"Export: {folder}")


JOB = Job(run=run, takes=("out",), reads=("model", "state", "published"))
