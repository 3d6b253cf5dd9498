"""llama.cpp as a peer: its programs that give logits and times."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recall.errors import InputError

_TIMER, _LOGITS = "llama-batched-bench", "llama-debug"
_INSTALL = (
    f"install it, for example with `conda install -c conda-forge 'llama.cpp=*=cpu*'`, and put {_TIMER} and {_LOGITS} "
    "on PATH or their folder in benchmark.llama_cpp.folder"
)
_LARGEST_BATCH = 2048
_PAGE = 256  # it keeps the keys and values of a sequence for a multiple of so many tokens
_WARM_UP = 16  # tokens that it reads as it starts


def missing(folder: str | None) -> str | None:
    """Returns why llama.cpp cannot run, and the cure. A `folder` that lacks its programs is refused."""
    if absent := [name for name in (_TIMER, _LOGITS) if _program(name, folder) is None]:
        if folder is not None:
            raise InputError(f"benchmark.llama_cpp names the folder {folder}, which has no program {absent[0]}")
        return f"it is not installed; {_INSTALL}"
    return None if find_spec("gguf") else "the package that writes its files is not installed; run: pip install gguf"


def _program(name: str, folder: str | None) -> str | None:
    return shutil.which(name, path=folder and os.path.expanduser(folder))


@dataclass(frozen=True)
class LlamaCpp:
    folder: str | None  # of its programs, which are otherwise on PATH
    threads: int

    def _run(self, name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        """Its OpenMP and MKL get the same threads, and no setting that this process has made for its own."""
        own = {key: x for key, x in os.environ.items() if not key.startswith(("OMP_", "GOMP_", "KMP_", "MKL_"))}
        own |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.threads))
        command = [_program(name, self.folder) or name, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=own)
        if done.returncode:
            said = done.stderr.strip().splitlines()
            cause = next((line for line in said if "error" in line.lower()), "".join(said[-1:]))
            raise InputError(f"{name} failed with status {done.returncode}: {cause}")
        return done

    def _on(self, file: Path, name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        on_the_cpu = ("--threads", self.threads, "--device", "none", "--fit", "off")
        return self._run(name, "--model", file, *on_the_cpu, *arguments)

    def version(self, file: Path) -> str:
        """Returns its build and the instruction sets that it was compiled for, on which its speed depends."""
        build = self._run(_TIMER, "--version").stderr.partition("version: ")[2].partition("\n")[0]
        said = self._on(file, _LOGITS, "--prompt", "a", "--no-warmup", "--tensor-filter", "none").stderr
        used = re.findall(r"(\w+) = 1 \|", said.partition("CPU : ")[2].partition("\n")[0])
        return f"{build}, with {' '.join(used)}"

    def logits(self, file: Path, text: str) -> tuple[Tensor, Tensor]:
        """Returns its tokens of `text`, and its logits for the token after them."""
        self._on(file, _LOGITS, "--prompt", text, "--save-logits", "--logits-output-dir", file.parent, "--no-warmup")
        ids = np.fromfile(file.with_name(f"llamacpp-{file.stem}-tokens.bin"), np.int32)
        logits = np.fromfile(file.with_name(f"llamacpp-{file.stem}.bin"), np.float32)
        return torch.from_numpy(ids).long(), torch.from_numpy(logits)

    def _timed(self, file: Path, piece: int, sequences: int, prompt: int, steps: list[int]) -> Any:
        """Runs once for each of `steps`, and returns the last run's figures: the others warm it up."""
        room = ((prompt + max(steps)) // _PAGE + 1) * _PAGE * sequences
        sizes = ("-c", room, "-b", max(_LARGEST_BATCH, piece), "-ub", piece)
        work = ("-npl", sequences, "-npp", prompt, "-ntg", ",".join(map(str, steps)))
        lines = self._on(file, _TIMER, *sizes, *work, "--output-format", "jsonl").stdout.splitlines()
        return json.loads([line for line in lines if line.startswith("{")][-1])

    def prefill_seconds(self, file: Path, tokens: int, piece: int) -> float:
        """It reads `piece` tokens at a time, and computes the logits of the last token alone."""
        return self._timed(file, piece, 1, tokens, [1, 1])["t_pp"]

    def decoding_seconds(self, file: Path, batch: int, steps: int) -> float:
        """In each step, `batch` sequences read a token and get its logits. An untimed step comes first."""
        return self._timed(file, max(batch, _WARM_UP), batch, 1, [steps])["t_tg"]
