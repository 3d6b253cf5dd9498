"""`+experiment=generate`: continue a prompt, or a file of them, with a run's last export or with a base."""

import json
from pathlib import Path

from recall.data.prompts import read_prompts
from recall.errors import InputError
from recall.jobs.settings import Settings
from recall.models.deployed import Model
from recall.models.export import MANIFEST, read_export
from recall.models.variant import uncalibrated
from recall.provenance.binding import flatten
from recall.provenance.documents import write_rows
from recall.provenance.hashing import data_sha256, file_sha256
from recall.runs.context import Context
from recall.runs.earlier import Earlier
from recall.runs.folder import open_run_folder
from recall.runs.inputs import open_base
from recall.runs.job import Job


def run(context: Context[Settings]) -> None:
    settings = context.settings
    if (settings.prompt is None) == (settings.prompts is None):
        raise InputError("give either prompt='some text' or prompts=FILE")
    if settings.prompt == "":
        raise InputError("the prompt is empty")
    prompts = [settings.prompt] if settings.prompt else read_prompts(Path(str(settings.prompts)).expanduser())
    if settings.run is None:
        base, export = open_base(context), None
        N, layers = base.model.geometry.state_size, base.model.geometry.layers
        format, sizes = settings.state.format(N), settings.state.layer_sizes(N, layers)
        variant = uncalibrated(format, base.model.geometry.table_shape, base.model.head.device, sizes)
    else:
        earlier = Earlier.open(settings.run)
        base, export = open_base(earlier.adopt(context)), earlier.last
        variant = read_export(export, base)
    outputs = Model(base, variant).generate(prompts, seed=settings.seed, **settings.generate.plain())
    rows = [{"prompt": prompt, "output": output} for prompt, output in zip(prompts, outputs, strict=True)]
    print(outputs[0] if settings.prompt else "\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    if settings.out is not None:
        binding = {
            "base": base.sha256,
            "export": export and file_sha256(export / MANIFEST),
            "prompts": data_sha256(prompts),
            "seed": settings.seed,
            **flatten({"generate": settings.generate.plain()}),
        }
        with open_run_folder(context, binding | context.numerics(base.numerics)) as run_folder:
            write_rows(path := run_folder.root / "generations.jsonl", rows)
            run_folder.keep(path)
            run_folder.finish()


JOB = Job(run=run, takes=("out", "dry_run", "run", "prompt", "prompts"), reads=("model", "state", "generate", "seed"))
