"""What a drafter's run will write."""

from pathlib import Path

from recall.data.text_files import read_lines
from recall.recipes.drafter.pair import drafters_own
from recall.recipes.drafter.settings import DrafterRunSettings
from recall.recipes.drafter.stages import DISTIL, RATE
from recall.recipes.drafter.targets import TOP
from recall.runs.context import Context
from recall.runs.disk import WITH_ADAM, Disk, StageDisk, estimate_of, lora_bytes, tables_bytes

_POSITION = 2 * 4 * (TOP + 1)  # bytes of a target: ids and log-probabilities, the tail and the drawn token
_TRIAL_TOKEN = 40  # the teacher's and each drafter's record of one token


def disk(context: Context[DrafterRunSettings]) -> Disk:
    settings = drafters_own(context)
    s, estimate = settings.drafter, estimate_of(settings)
    checkpoint, export = lora_bytes(estimate, s.training.rank, portable=False)
    export += (tables := tables_bytes(estimate))
    prompts = s.prose + s.cases
    if s.prompts is not None:
        prompts = sum(1 for _ in settings.data.reader.prompts(Path(s.prompts).expanduser()))
    epoch = -(-prompts // s.training.batch)
    if s.plan is not None:
        epoch = sum(bool(line.strip()) for line in read_lines(Path(s.plan).expanduser()))
    stages = [StageDisk(DISTIL, s.pilot_updates if s.pilot else s.epochs * epoch, checkpoint, export)]
    if not s.pilot:
        stages.append(StageDisk(RATE, s.confidence_epochs * epoch, WITH_ADAM * estimate.geometry.d_model, export))
    targets = _POSITION * prompts * s.teacher.blocks * len(s.training.positions)
    trials = _TRIAL_TOKEN * s.trial.prompts * s.trial.tokens * (not s.pilot)
    return Disk(stages, tables + export + targets + trials)  # the export is the one that it starts from
