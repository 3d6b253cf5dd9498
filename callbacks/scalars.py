"""TensorBoard scalars: a view of the journal and the measurements, one step for each update of the whole lineage."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from recall.provenance.documents import read_rows
from recall.provenance.durable import make_folder, writing
from recall.training.module import Hook, Row, TrainingModule


def scalars(row: Row) -> dict[str, float]:
    return {
        **{
            name.replace("gate_", "gate/") if name.startswith("gate_") else f"loss/{name}": value
            for name, value in row["losses"].items()
        },
        **{f"rate/{name}": rate for name, rate in row["rates"].items()},
        "optimizer/grad_norm": row["grad_norm"],
        "optimizer/loss_scale": row["scaler_before"]["scale"],
        "throughput/tokens_per_second": row["tokens"] / row["seconds"],
    }


class Scalars(Hook):
    """A resumed stage writes its events anew from the journal, so no step is doubled or missing.

    Records are written directly: `SummaryWriter` writes from a thread, where a full disk would hang the run.
    """

    def __init__(self, folder: Path, journal: Path, every: int) -> None:
        self.root, self.journal, self.every = folder, journal, every
        self.opened = ExitStack()

    def start(self, module: TrainingModule[Any]) -> None:
        place = self.root / module.spec.name  # a control's stages are a TensorBoard run of their own
        self.folder = place.parent
        make_folder(self.folder)
        with writing(self.folder):
            for stale in self.folder.glob(f"events.out.tfevents.*.{place.name}"):
                stale.unlink()
            path = self.folder / f"events.out.tfevents.{time.time_ns()}.{place.name}"
            self.file = self.opened.enter_context(path.open("wb", buffering=0))
        self._write(file_version="brain.Event:2")
        # Tells a TensorBoard that is already watching to forget this stage's earlier steps.
        self._write(step=module.spec.lineage.updates + 1, session_log=SessionLog(status=SessionLog.START))
        for row in read_rows(self.journal):
            self.on_attempt(module, row)
        for row in module.notes.measurements:
            self.on_measurement(module, row)

    def _write(self, **fields: Any) -> None:
        with writing(self.folder):
            RecordWriter(self.file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def on_attempt(self, module: TrainingModule[Any], row: Row) -> None:
        step = module.spec.lineage.updates + row["update"] + 1
        if row["grad_norm"] is not None and step % self.every == 0:
            self._write_scalars(step, scalars(row))

    def on_measurement(self, module: TrainingModule[Any], row: Row) -> None:
        measured = {f"{module.spec.name}/{name}": value for name, value in row.items() if name != "update"}
        self._write_scalars(module.spec.lineage.updates + row["update"], measured)

    def _write_scalars(self, step: int, values: dict[str, float]) -> None:
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=k, simple_value=x) for k, x in values.items()]))

    def before_save(self) -> None:
        with writing(self.folder):
            os.fsync(self.file.fileno())

    def close(self) -> None:
        self.opened.close()
