"""The prompts of a drafter's run, and what the teacher says after them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch

from recall.data.examples import Example, Examples, Rows
from recall.data.stream import derive_seed
from recall.data.windows import spread, training_windows
from recall.errors import InputError
from recall.models.base import Base
from recall.models.generation import Sampling, decode
from recall.models.variant import Variant
from recall.provenance.binding import Binding, flatten
from recall.provenance.hashing import data_sha256
from recall.recipes.drafter.settings import DrafterRunSettings
from recall.recipes.drafter.targets import (
    PER_FILE,
    TARGETS,
    Lesson,
    Taught,
    open_targets,
    part_path,
    write_part,
    write_targets,
)
from recall.runs.cases import checked_prompt
from recall.runs.folder import RunFolder
from recall.runs.inputs import RunInputs
from recall.runs.stage import copy_listed
from recall.state.formats import S16
from recall.tasks.encoding import prompt_ids
from recall.training.stop import stop_if

FOLDER = "targets"
TEACHER = Variant(S16)
_HELD_OUT, _AT_ONCE = 10, 32

Trial = tuple[str, list[int]]  # a held-out prompt, behind its kind


def _own_prompts(path: Path, inputs: RunInputs, most: int) -> tuple[Iterator[list[int]], list[Trial]]:
    read, tokenizer = inputs.settings.data.reader.prompts, inputs.base.tokenizer
    held = list(islice(read(path), _HELD_OUT - 1, _HELD_OUT * most, _HELD_OUT))
    if not held:
        raise InputError(f"{path} has fewer than {_HELD_OUT} prompts, so none is left to measure on")
    kept_out = {case.prompt for case in held}
    train = (checked_prompt(case, tokenizer) for case in read(path) if case.prompt not in kept_out)
    return train, [("own", checked_prompt(case, tokenizer)) for case in held]


def _default_prompts(settings: DrafterRunSettings, inputs: RunInputs) -> tuple[Iterator[list[int]], list[Trial]]:
    """Prose windows and the task's cases. The two splits measure on different ones of each."""
    s, tokenizer = settings.drafter, inputs.base.tokenizer
    fresh, half = settings.task.fresh(s.teacher.seed), -(-s.trial.prompts // 2)
    train = training_windows(inputs.prose, s.prose_tokens, s.prose).tolist()
    cases = map(fresh, range(s.cases)) if fresh else spread(settings.task.cases("train"), s.cases)
    train += [prompt_ids(case, tokenizer) for case in cases]
    windows = training_windows(inputs.held_out, s.prose_tokens, 2 * half * bool(s.prose)).tolist()
    asked = [case for case in inputs.eval_set.cases if not case.removed]
    held = [("prose", ids) for ids in windows[settings.evaluation.split == "confirm" :: 2]]
    kind = "recall" if settings.data.task is None else "task"
    held += [(kind, prompt_ids(case, tokenizer)) for case in spread(asked, half * bool(s.cases))]
    return iter(train), held


@dataclass(frozen=True)
class Teaching:
    settings: DrafterRunSettings
    teacher: Base
    prompts: Examples
    trials: list[Trial]

    @classmethod
    def prepare(cls, settings: DrafterRunSettings, inputs: RunInputs) -> "Teaching":
        s = settings.drafter
        if s.prompts is None:
            train, trials = _default_prompts(settings, inputs)
        else:
            train, trials = _own_prompts(Path(s.prompts).expanduser(), inputs, s.trial.prompts)
        prompts = Examples((ids, []) for ids in train)
        if not (len(prompts) and trials):
            raise InputError(f"there are {len(prompts)} prompts to train on and {len(trials)} to measure on")
        return cls(settings, inputs.base, prompts, trials)

    @property
    def block(self) -> int:
        return len(self.settings.drafter.training.positions)

    @property
    def fingerprint(self) -> Binding:
        """All that the stored targets follow from."""
        teacher = self.settings.drafter.teacher.plain() | {"block": self.block, "base": self.teacher.sha256}
        return flatten({"teacher": teacher, "tokenizer": self.teacher.tokenizer_sha256, "prompts": self.prompts.sha256})

    @property
    def binding(self) -> Binding:
        return self.fingerprint | {"trials": data_sha256(self.trials)}

    def _teach(self, prompts: list[list[int]], top_share: float) -> Taught:
        s, positions = self.settings.drafter.teacher, []
        chances = [random.Random(derive_seed(s.seed, data_sha256(prompt))) for prompt in prompts]
        steps = decode(self.teacher, TEACHER, prompts, Sampling(s.temperature, seed=s.seed))
        for _ in range(s.blocks):
            kept = torch.tensor([chance.random() < top_share for chance in chances])
            positions += [Taught.of(x.cpu(), torch.tensor(drawn), kept) for x, drawn in islice(steps, self.block)]
        return Taught(*(torch.stack(field, dim=1) for field in zip(*positions, strict=True)))

    @cached_property
    def held_out(self) -> list[Lesson]:
        prompts, lessons = sorted((ids for _, ids in self.trials), key=len), []
        for first in range(0, len(prompts), size := self.settings.drafter.training.batch):
            taught = self._teach(part := prompts[first : first + size], 1.0)
            whole = [Example(torch.tensor(x + y), len(x)) for x, y in zip(part, taught.sampled.tolist(), strict=True)]
            lessons.append(Lesson(Rows.of(whole), taught, len(part)))
        return lessons

    def _record(self, run_folder: RunFolder[DrafterRunSettings], folder: Path) -> None:
        count, share = len(self.prompts), self.settings.drafter.teacher.top_share
        with run_folder.progress("record targets", count) as update:
            for number, first in enumerate(range(0, count, PER_FILE)):
                if not part_path(folder, number).exists():
                    parts, last = [], min(first + PER_FILE, count)
                    for start in range(first, last, _AT_ONCE):
                        stop_if(run_folder.stop.signal)
                        numbers = range(start, min(start + _AT_ONCE, last))
                        parts.append(self._teach([self.prompts[each].tokens.tolist() for each in numbers], share))
                        update(numbers.stop, "prompts")
                    write_part(folder, number, Taught(*map(torch.cat, zip(*parts, strict=True))))
        write_targets(folder, self.fingerprint, count)

    def store(self, run_folder: RunFolder[DrafterRunSettings], earlier: Path | None) -> Path:
        """Records the targets, or copies those of an `earlier` run. What is there already is kept."""
        folder = run_folder.root / FOLDER

        def make() -> None:
            if (folder / TARGETS).exists():
                return
            if earlier is None:
                self._record(run_folder, folder)
            else:
                copy_listed(earlier / TARGETS, open_targets(earlier, self.fingerprint), folder)

        run_folder.ranks.on_rank0(make)
        run_folder.keep(folder / TARGETS, open_targets(folder, self.fingerprint))
        return folder
