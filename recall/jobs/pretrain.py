"""`+experiment=pretrain`: train a tokenizer and a small Mamba-2, store them in Hugging Face format, and score them."""

from copy import deepcopy
from dataclasses import replace

import torch

from recall.callbacks.finite_masters import FiniteMasters
from recall.callbacks.provenance import Provenance
from recall.data.episodes import word_fragments
from recall.data.mixture import MixtureStream
from recall.data.vocabulary import train_tokenizer
from recall.data.windows import tokenize
from recall.display import say
from recall.errors import InputError
from recall.jobs.arms import report_arms
from recall.jobs.exam import Exam
from recall.jobs.session import Session
from recall.jobs.stage import Training, run_stage
from recall.jobs.study import open_corpus
from recall.jobs.workspace import open_workspace
from recall.models.base import load_base
from recall.models.initialization import fresh_model
from recall.models.loaders import huggingface
from recall.models.source import Source
from recall.models.tokenizer import JsonTokenizer
from recall.provenance.binding import Binding, flatten
from recall.provenance.hashing import data_sha256, tensors_sha256
from recall.training.pretrain import Pretraining
from recall.training.progress import Lineage
from recall.training.recipe import Stage


def prepare(session: Session) -> tuple[Training, Exam]:
    settings, options = session.settings, session.settings.pretrain
    if session.gave("model.source", "model.tokenizer", "state"):
        raise InputError("pretrain makes a new base on an exact state; its shape is pretrain.geometry")
    if options.geometry.inner % options.geometry.d_model:
        raise InputError("pretrain.geometry: heads * head_dim must be a multiple of d_model, as transformers requires")
    corpus = open_corpus(settings)
    tokenizer = JsonTokenizer(train_tokenizer(corpus.train, options.geometry.vocabulary).to_str())
    prose = tokenize(corpus.train, tokenizer)
    if len(prose) <= options.mixture.prose_tokens:
        raise InputError(f"the corpus is too short: {len(prose)} training tokens do not fill one row")
    exam = Exam.prepare(settings, corpus, tokenizer)
    geometry = replace(options.geometry, vocabulary=tokenizer.size)  # a small corpus may give fewer tokens
    numbers = [token for token in range(tokenizer.size) if tokenizer.decode([token]).isdecimal()]
    stream = MixtureStream(
        options.mixture, settings.seed, options.schedule.updates, prose, tokenizer, word_fragments(tokenizer)
    )

    def data() -> Binding:
        return {"tokenizer": data_sha256(tokenizer.backend.to_str()), "data.prose.tokens": tensors_sha256({"": prose})}

    initial = fresh_model(geometry, settings.seed, options.start, numbers)
    say(f"Model: {sum(p.numel() for p in initial.parameters()):,} parameters. Prose: {len(prose):,} training tokens.")
    binding = data() | flatten({"pretrain": options.plain(), "seed": settings.seed}) | session.numerics()
    stage = Stage("pretrain", binding, options.schedule, Lineage(), options.clip, scaler=None)
    training = Training(
        stage,
        lambda: Pretraining(stage, stream, deepcopy(initial), options, session.team),
        lambda export: [Provenance({}, data), FiniteMasters(torch.float32)],
        lambda recipe, folder: huggingface.write(folder, recipe.model, tokenizer),
        "model.safetensors",
    )
    return training, exam


def run(session: Session) -> None:
    training, exam = prepare(session)
    with open_workspace(session, training.stage.binding | exam.binding) as workspace:
        export = run_stage(workspace, training).export
        report_arms(workspace, load_base(Source(export), session.team.device), exam, {})
        say(f"Use it with: model.source={export}")
