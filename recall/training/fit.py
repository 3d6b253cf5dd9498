"""Running a recipe on Lightning's Trainer, with everything that Recall does itself switched off."""

import logging
import signal
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from recall.training.module import Hook, TrainingModule
from recall.training.stop import stop_if

_EXPECTED_WARNINGS = (
    "GPU available but not used",  # trainer.accelerator said so
    r".*LeafSpec.* is deprecated",  # Lightning's own use of torch
)


def fit(module: TrainingModule[Any], hooks: Sequence[Hook], nodes: int = 1) -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    ranks, module.hooks = module.ranks, list(hooks)
    with warnings.catch_warnings(), ExitStack() as closing:
        for message in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for hook in hooks:
            closing.callback(hook.close)
        trainer = Trainer(
            accelerator=ranks.device.type,
            strategy=DDPStrategy() if ranks.size > 1 else SingleDeviceStrategy(ranks.device),
            devices=ranks.size // nodes,
            num_nodes=nodes,
            plugins=[ranks.environment],
            precision="32-true",
            callbacks=list(hooks),
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            inference_mode=False,
        )
        try:
            trainer.fit(module)
        except SIGTERMException:  # it came in the instant before our handler was back; Lightning would exit 0
            stop_if(signal.SIGTERM)
