"""Callbacks as a user would write them, for `+callbacks.NAME._target_=tests.plugins.NAME`."""

import os
import signal
from typing import ClassVar

import torch
from lightning import Callback

HOOKS = (
    *("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"),
    *("on_train_epoch_end", "on_train_end", "on_fit_end"),
)


class Watching(Callback):
    calls: ClassVar[list] = []

    def __init__(self):
        for name in HOOKS:
            setattr(self, name, lambda trainer, *args, name=name, **_: self.calls.append((name, trainer.global_step)))


class Counting(Callback):
    """Logs how many batches it has seen, and asks the run to stop after update `stop_at`."""

    def __init__(self, stop_at=None):
        self.state, self.stop_at = {"seen": torch.tensor(0), 1: (float("inf"), [None])}, stop_at

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        assert self.state[1] == (float("inf"), [None])
        assert outputs["loss"] == trainer.callback_metrics["loss/total"]
        self.state["seen"] += 1
        self.log("mine/seen", self.state["seen"].float(), sync_dist=True)
        if trainer.global_step == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Unstorable(Callback):
    def state_dict(self):
        return {"file": open}


class Meddling(Callback):
    def __init__(self, what):
        self.what = what

    def on_before_optimizer_step(self, trainer, module, optimizer):
        group = optimizer.param_groups[0]
        if self.what == "weights":
            group["params"][0].data.add_(1e-3)
        elif self.what == "gradients":
            group["params"][0].grad.data.mul_(0.5)
        elif self.what == "rates":
            group["lr"] *= 2
        elif self.what == "moments":
            optimizer.state.clear()
        else:
            trainer.should_stop = True
