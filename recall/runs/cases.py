"""A task's cases as a base is asked them: each with its length of output, and with an answer if its row has none."""

from dataclasses import replace

from recall.display import progress
from recall.errors import InputError
from recall.evaluation.scoring import case_batches
from recall.models.base import Base
from recall.models.generation import Sampling, generate_ids
from recall.models.tokenizer import Tokenizer
from recall.models.variant import Variant
from recall.runs.settings import RunSettings
from recall.state.formats import S16
from recall.tasks.encoding import spaced
from recall.tasks.interface import Case
from recall.tasks.verdicts import SHORTEST_OUTPUT, final_number, output_tokens


def with_lengths(cases: list[Case], settings: RunSettings, tokenizer: Tokenizer) -> list[Case]:
    """Returns the cases with `max_new_tokens` set. A fixed length that no answer of a row fits in is refused."""
    fixed = settings.evaluation.max_new_tokens

    def length(case: Case) -> int:
        if not case.place:
            return fixed or SHORTEST_OUTPUT
        answers = [spaced(case.prompt, answer) for answer in (case.answer, *case.others)]
        if fixed is None:
            return output_tokens(case, max(map(len, tokenizer.encode_all(answers))))
        if case.verdict == "last_number":  # the working before the number need not be repeated
            answers = [str(final_number(answer)) for answer in answers]
        if not case.agreement and (least := min(map(len, tokenizer.encode_all(answers)))) > fixed:
            raise InputError(f"{case.place}: the answer has {least} tokens; raise evaluation.max_new_tokens to that")
        return fixed

    return [replace(case, max_new_tokens=length(case)) for case in cases]


def answered(cases: list[Case], settings: RunSettings, base: Base) -> list[Case]:
    """Returns the cases, with the exact model's greedy continuation as the answer of each that has none."""
    unanswered = with_lengths([case for case in cases if case.agreement], settings, base.tokenizer)
    if not unanswered:
        return cases
    filled: dict[str, Case] = {}
    with progress("continue the prompts", len(unanswered), shown=settings.trainer.enable_progress_bar) as update:
        for batch in case_batches(unanswered, base, settings.evaluation.batch_size):
            most = max(case.max_new_tokens for case, _ in batch)
            outputs = generate_ids(base, Variant(S16), [prompt for _, prompt in batch], most, Sampling())
            for (case, prompt), ids in zip(batch, outputs, strict=True):
                answer = base.tokenizer.continuation(prompt, ids[: case.max_new_tokens])
                tokens = (*ids, *base.eos[:1])[: case.max_new_tokens]  # with EOS if the model ended
                filled[case.id] = replace(case, answer=answer, continuation=tokens)
            update(len(filled), "prompts")
    return [filled.get(case.id, case) for case in cases]
