"""`+experiment=calibrate`: make the state tables, and score the quantized state against `s16`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from recall.data.cases import make_cases
from recall.data.pairs import encode_cases
from recall.data.prompts import read_prompts
from recall.data.windows import evenly_spaced
from recall.errors import InputError
from recall.evaluation.comparison import QUANTIZED
from recall.evaluation.sensitivity import Reading, Sample, damages, gramians, readings, readout_energies
from recall.jobs.arms import report_arms
from recall.jobs.plan import Plan
from recall.jobs.session import Session
from recall.jobs.study import Study
from recall.jobs.workspace import Workspace, open_workspace
from recall.models.export import MANIFEST, open_export, write_export
from recall.models.generation import Sampling, generate_ids
from recall.models.variant import Variant
from recall.provenance.binding import Binding, flatten
from recall.provenance.hashing import data_sha256
from recall.state.allotment import allot
from recall.state.calibration import balanced_basis, magnitude_tables, ranked
from recall.state.formats import S16
from recall.state.packing import State
from recall.training.stop import stop_if

CALIBRATION = "calibration"
MAX_PROMPTS, MAX_PROMPT_TOKENS = 4096, 32768


def run(session: Session) -> None:
    study = Study.prepare(session)
    calibration = Calibration.prepare(session, study)
    with open_workspace(session, study.binding | calibration.binding | study.exam.binding) as workspace:
        report_arms(workspace, study.base, study.exam, {QUANTIZED: calibration.store(workspace)})


def _own_prompts(path: Path, study: Study) -> list[list[int]]:
    prompts = read_prompts(path)
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"{path} has {len(prompts):,} prompts, past the limit of {MAX_PROMPTS:,} for calibration")
    scored = {case.prompt.rstrip() for case in study.exam.cases + study.exam.extra}
    encoded = study.base.tokenizer.encode_all(prompts)
    for number, (prompt, ids) in enumerate(zip(prompts, encoded, strict=True), start=1):
        if prompt.rstrip() in scored:
            raise InputError(f"{path}: prompt {number} is also an evaluation case, which would flatter the result")
        if not 0 < len(ids) <= MAX_PROMPT_TOKENS:
            raise InputError(f"{path}: prompt {number} has {len(ids):,} tokens; the limit is {MAX_PROMPT_TOKENS:,}")
    return encoded


@dataclass(frozen=True)
class Calibration:
    study: Study
    prompts: list[list[int]]
    answers: list[list[int]] | None  # None: the model's own continuations
    binding: Binding

    @classmethod
    def prepare(cls, session: Session, study: Study) -> "Calibration":
        options, prompts, answers = session.settings.calibration, [], None
        if options.prompts is not None:
            prompts = _own_prompts(Path(options.prompts).expanduser(), study)
        elif options.cases:
            cases = make_cases("train", session.settings.data.cases.train)
            examples = encode_cases([cases[i] for i in evenly_spaced(len(cases), options.cases)], study.base.tokenizer)
            prompts, answers = [x[:end].tolist() for x, end in examples], [x[end:].tolist() for x, end in examples]
        bound = options.plain() | {"prompts": data_sha256([prompts, answers]) if prompts else None}
        return cls(study, prompts, answers, flatten({"calibration": bound}))

    def store(self, workspace: Workspace, place: str = "") -> Path:
        """Returns the folder, which loads as an export without an adapter. One that is there already is kept."""
        folder = workspace.root / place / CALIBRATION

        def make() -> None:
            if not (folder / MANIFEST).exists():
                write_export(folder, self.study.base, self._variant(workspace), self.study.binding | self.binding)

        workspace.team.lead(make)
        workspace.keep(folder / MANIFEST, open_export(folder))
        workspace.exports.setdefault(QUANTIZED, CALIBRATION)
        return folder

    def _variant(self, workspace: Workspace) -> Variant:
        if not self.study.format.tiered:
            return Variant(self.study.format)
        settings, model, options = workspace.settings, self.study.base.model, workspace.settings.calibration
        plan = Plan(settings, model.geometry, workspace.team.device)
        variant = plan.variant(settings.state)
        if variant.tables is None:  # one tier: no order of the coordinates changes anything
            return variant
        samples = self._samples(workspace)

        def read(title: str) -> Iterator[Reading]:
            with workspace.progress(title, len(samples)) as update:
                for done, sample in enumerate(samples, start=1):
                    stop_if(workspace.stop.signal)
                    yield from readings(model, sample, done, settings.training.logit_chunk, plan.recompute)
                    update(done, "")

        if options.method == "magnitude":
            tables = magnitude_tables(self._carries(workspace), model.geometry.groups)
        elif options.method == "readout":
            tables = ranked(readout_energies(read("calibrate")))
        else:
            written, needed = gramians(read("calibrate")).unbind(1)
            tables = balanced_basis(written, needed, options.max_condition)
        variant = replace(variant, tables=tables.to(model.head.device))
        if options.allot and variant.format.ordered:
            variant = replace(variant, layers=allot(damages(read("allot bytes"), variant), variant.format))
        return variant

    def _prose(self, workspace: Workspace) -> Tensor:
        return self.study.windows[: workspace.settings.calibration.windows, : workspace.settings.calibration.tokens]

    def _samples(self, workspace: Workspace) -> list[Sample]:
        options, base, prose = workspace.settings.calibration, self.study.base, self._prose(workspace)
        answers = self.answers or [
            generate_ids(base, Variant(S16), [prompt], options.answer_tokens, Sampling())[0] or [base.eos[0]]
            for prompt in self.prompts
        ]
        return [
            *(Sample(window, 0, options.prose_weight / len(prose)) for window in prose if options.prose_weight),
            *(
                Sample(torch.tensor(prompt + answer), len(prompt), 1 / len(answers))
                for prompt, answer in zip(self.prompts, answers, strict=True)
            ),
        ]

    @torch.no_grad()
    def _carries(self, workspace: Workspace) -> Iterator[list[State]]:
        """Every layer's carry after each token, read from the cache of the unadapted model."""
        model = self.study.base.model
        ids = self._prose(workspace).to(model.head.device)
        cache = model.new_cache(Variant(S16), len(ids))
        with workspace.progress("calibrate", ids.shape[1]) as update:
            for done, token in enumerate(ids.split(1, dim=1), start=1):
                stop_if(workspace.stop.signal)
                model(token, Variant(S16), cache)
                yield [layer.state for layer in cache.layers]
                update(done, "")
