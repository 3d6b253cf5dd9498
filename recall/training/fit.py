"""Running a recipe on Lightning's Trainer, with everything that Recall does itself switched off."""

import logging
import signal
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from recall.training.module import Hook, TrainingModule
from recall.training.stop import stop_if

_EXPECTED_WARNINGS = (
    "GPU available but not used",  # trainer.accelerator said so
    r".*LeafSpec.* is deprecated",  # Lightning's own use of torch
    r"Found \d+ module\(s\) in eval mode",  # a hybrid trains without dropout
)


def fit(
    module: TrainingModule[Any],
    callbacks: Sequence[Callback],
    nodes: int = 1,
    loggers: Sequence[Logger] = (),
    log_every: int = 1,
    folder: Path | None = None,
) -> None:
    """Trains until the stage ends. `folder` is for the files of Lightning's callbacks that are given no place."""

    def has(kind: type[Callback]) -> bool:
        return any(isinstance(callback, kind) for callback in callbacks)

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    ranks, module.hooks = module.ranks, [each for each in callbacks if isinstance(each, Hook)]
    with warnings.catch_warnings(), ExitStack() as closing:
        for message in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for hook in module.hooks:
            closing.callback(hook.close)
        trainer = Trainer(
            accelerator=ranks.device.type,
            strategy=DDPStrategy() if ranks.size > 1 else SingleDeviceStrategy(ranks.device),
            devices=ranks.size // nodes,
            num_nodes=nodes,
            plugins=[ranks.environment],
            precision="32-true",
            callbacks=list(callbacks),
            max_epochs=1,
            logger=list(loggers) or False,
            log_every_n_steps=log_every,
            default_root_dir=folder,
            enable_checkpointing=has(Checkpoint),
            enable_progress_bar=has(ProgressBar),
            enable_model_summary=False,
            use_distributed_sampler=False,
            inference_mode=False,
        )
        try:
            trainer.fit(module)
        except SIGTERMException:  # it came in the instant before our handler was back; Lightning would exit 0
            stop_if(signal.SIGTERM)
