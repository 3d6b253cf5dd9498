"""What a drafter's run will write."""

from pathlib import Path

from recall.data.text_files import read_lines
from recall.recipes.drafter.pair import drafters_own
from recall.recipes.drafter.settings import DrafterRunSettings
from recall.recipes.drafter.stages import DISTIL, RATE
from recall.recipes.drafter.targets import TOP
from recall.runs.context import Context
from recall.runs.disk import WITH_ADAM, Disk, StageDisk, estimate_of, lora_bytes, tables_bytes, tuning_bytes

_POSITION = 2 * 4 * (TOP + 1)  # bytes of a target: ids and log-probabilities, the tail and the drawn token
_TRIAL_TOKEN = 40  # the teacher's and each drafter's record of one token
_PROMPT = 150  # a trial's own text, roughly


def disk(context: Context[DrafterRunSettings]) -> Disk:
    settings = drafters_own(context)
    s, estimate = settings.drafter, estimate_of(settings)
    rank, tables = s.training.rank, tables_bytes(estimate)
    if rank is None:  # the weights are stored once, and the other exports hold none
        (checkpoint, distilled), export = tuning_bytes(estimate, None), tables
    else:
        checkpoint, lora = lora_bytes(estimate, rank, portable=False)
        distilled = export = lora + tables
    prompts = s.prose + s.cases
    if s.prompts is not None:
        prompts = sum(1 for _ in settings.data.reader.prompts(Path(s.prompts).expanduser()))
    epoch = -(-prompts // s.training.batch)
    if s.plan is not None:
        epoch = sum(bool(line.strip()) for line in read_lines(Path(s.plan).expanduser()))
    stages = [StageDisk(DISTIL, s.pilot_updates if s.pilot else s.epochs * epoch, checkpoint, distilled, rank is None)]
    if not s.pilot:
        stages.append(StageDisk(RATE, s.confidence_epochs * epoch, WITH_ADAM * estimate.geometry.d_model, export))
    targets = _POSITION * prompts * s.teacher.blocks * len(s.training.positions)
    trials = s.trial.prompts * (_TRIAL_TOKEN * s.trial.tokens + _PROMPT) * (not s.pilot)
    return Disk(stages, tables + export + targets + trials)  # the export is the one that it starts from
