"""After each epoch: keeps its weights, moves the links to the best ones, and stops a run that stalls or forgets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from recall.provenance.durable import write_link
from recall.recipes.replay_finetune.retention import Plateau, Retention, best_epochs, reason_to_stop
from recall.training.module import Hook, Row, TrainingModule


def epoch_folder(epoch: int) -> str:
    return f"epoch-{epoch:03}"


class Patience(Hook):
    """Files come before the checkpoint that counts the epoch. After a crash between the two, the epoch is
    measured again from an earlier checkpoint, and gives the same files."""

    def __init__(
        self, folder: Path, write: Callable[[Any, Path], None], plateau: Plateau, retention: Retention
    ) -> None:
        self.folder, self.write, self.plateau, self.retention = folder, write, plateau, retention

    def on_measurement(self, module: TrainingModule[Any], row: Row) -> None:
        def keep() -> None:
            self.write(module, self.folder / epoch_folder(row["epoch"]))
            for name, epoch in best_epochs(module.notes.having("epoch"), self.retention).items():
                write_link(self.folder / name, epoch_folder(epoch))

        if row.get("epoch"):
            module.ranks.on_rank0(keep)
            module.notes.ended, module.save_due = reason_to_stop(row, self.plateau, self.retention), True
