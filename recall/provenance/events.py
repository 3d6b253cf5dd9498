"""TensorBoard's event files. Its `SummaryWriter` writes from a thread, where a full disk would hang the run."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from recall.provenance.durable import make_folder, writing

TENSORBOARD = "tensorboard"


class EventFile:
    """A new file of the TensorBoard run in `folder`. It replaces any earlier one of the same `name`."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        make_folder(folder)
        with writing(folder):
            for stale in folder.glob(f"events.out.tfevents.*.{name}"):
                stale.unlink()
            self.file = (folder / f"events.out.tfevents.{time.time_ns()}.{name}").open("wb", buffering=0)
        self._write(file_version="brain.Event:2")

    def _write(self, **fields: Any) -> None:
        with writing(self.folder):
            RecordWriter(self.file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def restart(self, step: int) -> None:
        """Tells a TensorBoard that is already watching to forget what it has read from `step` on."""
        self._write(step=step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=k, simple_value=x) for k, x in values.items()]))

    def hparams(self, values: Mapping[str, str | float | bool]) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb  # slow to import

        self._write(summary=hparams_pb(values))

    def sync(self) -> None:
        with writing(self.folder):
            os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()
