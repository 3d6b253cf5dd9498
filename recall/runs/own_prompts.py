"""The prompts of `calibration.prompts`, checked and encoded."""

from pathlib import Path

from recall.data.prompts import read_prompts
from recall.errors import InputError
from recall.runs.inputs import RunInputs
from recall.tasks.encoding import MAX_TOKENS

MAX_PROMPTS = 4096


def own_prompts(path: Path, inputs: RunInputs) -> list[list[int]]:
    prompts = read_prompts(path)
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"{path} has {len(prompts):,} prompts, past the limit of {MAX_PROMPTS:,} for calibration")
    scored = {case.prompt.rstrip() for case in inputs.eval_set.cases + inputs.eval_set.extra}
    encoded = list(map(inputs.base.tokenizer.prompt_ids, prompts))
    for number, (prompt, ids) in enumerate(zip(prompts, encoded, strict=True), start=1):
        if prompt.rstrip() in scored:
            raise InputError(f"{path}: prompt {number} is also an evaluation case, which would flatter the result")
        if not 0 < len(ids) <= MAX_TOKENS:
            raise InputError(f"{path}: prompt {number} has {len(ids):,} tokens; the limit is {MAX_TOKENS:,}")
    return encoded
