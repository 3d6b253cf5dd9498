"""A new base's training data: rows of prose beside rows of lookup episodes."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from recall.data.episodes import Episode, Style, make_episode
from recall.data.stream import derive_seed
from recall.models.tokenizer import JsonTokenizer
from recall.schema import Schema


class MixtureSettings(Schema):
    prose_rows: PositiveInt
    prose_tokens: PositiveInt  # targets in each row
    episode_tokens: NonNegativeInt  # rows are added until they hold this many; 0 trains on prose alone
    first_records: int = Field(ge=1, le=1000)
    last_records: int = Field(ge=1, le=1000)
    ramp: float = Field(
        gt=0, le=1
    )  # the share of the run over which the records, and the absent keys, grow to their full number
    style: Style


class Rows(NamedTuple):
    tokens: Tensor  # [rows, length]
    scored: Tensor  # whether each is a target


@dataclass(frozen=True)
class MixtureStream:
    settings: MixtureSettings
    seed: int
    updates: int
    prose: Tensor
    tokenizer: JsonTokenizer
    fragments: list[str]

    def _ramp(self, index: int) -> float:
        """Slow at first: matching keys has to be learnt on easy episodes."""
        return min(index / (self.settings.ramp * self.updates), 1) ** 2

    def _records(self, index: int) -> int:
        """Between a third of the curriculum's present limit and all of it; the same on every rank."""
        s = self.settings
        most = round(s.first_records + (s.last_records - s.first_records) * self._ramp(index))
        return random.Random(derive_seed(self.seed, "records", index)).randint((most + 2) // 3, most)

    def describe(self, index: int) -> dict[str, Any]:
        return {"records": self._records(index)}

    def batch(self, index: int, rank: int) -> dict[str, Rows]:
        s, rng = self.settings, random.Random(derive_seed(self.seed, index, rank))
        starts = [rng.randrange(len(self.prose) - s.prose_tokens) for _ in range(s.prose_rows)]
        prose = torch.stack([self.prose[start : start + s.prose_tokens + 1] for start in starts]).long()
        batch = {"prose_ce": Rows(prose, torch.ones_like(prose, dtype=torch.bool))}
        if s.episode_tokens:
            style = s.style.model_copy(update={"absent": s.style.absent * self._ramp(index)})
            batch["answer_ce"] = self._episodes(rng, self._records(index), style)
        return batch

    def _episodes(self, rng: random.Random, records: int, style: Style) -> Rows:
        rows: list[Rows] = []
        while (total := sum(len(row.tokens) for row in rows)) < self.settings.episode_tokens:
            rows.append(self._encode(make_episode(rng, self.fragments, records, style)))
        # Cut to the mean length: a long row loses its last queries, and little is padding.
        length = total // len(rows)
        columns = zip(*rows, strict=True)
        return Rows(
            *(torch.nn.utils.rnn.pad_sequence(list(column), batch_first=True)[:, :length] for column in columns)
        )

    def _encode(self, episode: Episode) -> Rows:
        encoding = self.tokenizer.backend.encode(episode.text)
        scored = {place for span in episode.answers for place in range(*span)}
        return Rows(torch.tensor(encoding.ids), torch.tensor([start in scored for start, _ in encoding.offsets]))
