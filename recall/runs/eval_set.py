"""The evaluation set: the cases and the windows of prose that every arm of a run is scored on."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from recall.data.corpus import Corpus
from recall.data.tokens import Tokens
from recall.data.windows import evaluation_windows, tokenize
from recall.errors import InputError
from recall.models.base import Base
from recall.models.tokenizer import Tokenizer
from recall.provenance.binding import Binding, flatten
from recall.provenance.hashing import tensors_sha256
from recall.runs.cases import answered, with_lengths
from recall.runs.settings import RunSettings
from recall.tasks.interface import Case, cases_sha256
from recall.tasks.own_cases import own_cases
from recall.tasks.suites import distance_cases, unseen_form_cases
from recall.tasks.verdicts import SHORTEST_OUTPUT


def evaluation_cases(settings: RunSettings) -> list[Case]:
    return settings.task.cases(settings.evaluation.split, settings.evaluation.samples)


def _suites(settings: RunSettings, prose: Tokens, tokenizer: Tokenizer) -> list[Case]:
    options, cases = settings.evaluation, []
    drawn = (options.split, getattr(settings.data.cases, options.split), options.suite_samples)
    if options.distances:
        cases += distance_cases(*drawn, options.distances, prose, tokenizer)
    if options.unseen_forms:
        cases += unseen_form_cases(*drawn)
    if options.own_cases is not None:
        cases += own_cases(Path(options.own_cases).expanduser())
    return cases


@dataclass(frozen=True)
class EvalSet:
    cases: list[Case]
    windows: list[Tensor]
    extra: list[Case]  # of the suites
    binding: Binding
    long: Tensor | None = None  # one text, on which drift is followed far past a window

    @classmethod
    def prepare(cls, settings: RunSettings, corpus: Corpus, base: Base) -> "EvalSet":
        return cls.on(settings, tokenize(corpus.evaluation, base.tokenizer), corpus.split, base.tokenizer, base)

    @classmethod
    def on(
        cls, settings: RunSettings, tokens: Tokens, origin: str, tokenizer: Tokenizer, base: Base | None = None
    ) -> "EvalSet":
        """Without a `base`, every case must have an answer of its own."""
        options = settings.evaluation
        least = min(options.window, settings.training.order.segment)
        if len(tokens) <= least:
            raise InputError(
                f"the corpus is too short: its evaluation part ({origin}) has {len(tokens)} tokens, "
                f"and more than {least} are needed"
            )
        cases, windows = evaluation_cases(settings), evaluation_windows(tokens, options.window, options.windows)
        extra = _suites(settings, tokens, tokenizer)
        cases, extra = (with_lengths(x, settings, tokenizer) for x in (cases, extra))
        if base is not None:
            cases, extra = (answered(x, settings, base) for x in (cases, extra))
        long = tokens[: min(options.long, len(tokens))] if options.long else None
        hashes = {
            "long_prose": None if long is None else tensors_sha256({"long": long}),
            "max_new_tokens": options.max_new_tokens or SHORTEST_OUTPUT,
            "cases": cases_sha256(cases),
            "suites": cases_sha256(extra) if extra else None,
            "prose": tensors_sha256({str(index): window for index, window in enumerate(windows)}),
            "targets": sum(len(window) - 1 for window in windows),
        }
        bound = options.model_dump(mode="json", exclude={"own_cases"})  # the file may move
        return cls(cases, windows, extra, flatten({"evaluation": bound | hashes}), long)
