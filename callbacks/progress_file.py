"""`progress.json`: where a stage stands and when it should end, for a script or a dashboard to poll."""

import json
import time
from pathlib import Path
from typing import Any

from recall.provenance.durable import write_bytes
from recall.training.module import Hook, Recipe

PROGRESS = "progress.json"
_SECONDS = 5.0


class ProgressFile(Hook):
    def __init__(self, folder: Path) -> None:
        self.path = folder / PROGRESS

    def start(self, recipe: Recipe[Any]) -> None:
        self.began, self.first, self.written = time.monotonic(), recipe.progress.updates, -float("inf")

    def settled(self, recipe: Recipe[Any]) -> None:
        now, done = time.monotonic(), recipe.progress.updates
        if recipe.team.leads and (now - self.written >= _SECONDS or done == recipe.stop_at):
            status = {
                "updates": done,
                "of": recipe.stop_at,
                "eta_seconds": round((now - self.began) / (done - self.first) * (recipe.stop_at - done), 1),
                "ended": recipe.notes.ended,
                "measurements": recipe.notes.measurements,
            }
            write_bytes(self.path, (json.dumps(status, indent=1) + "\n").encode())
            self.written = now
