"""The settings of each job that trains nothing: the shared keys, and its own."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from recall.models.mamba2.geometry import Geometry
from recall.recipes.resurface.settings import AdapterRunSettings
from recall.schema import Schema, Share
from recall.settings import RowFile, RunSettings
from recall.state.formats import MAX_WINDOW
from recall.tasks.own_cases import LONG_PROMPTS

# Chosen on the dev split of both bundled bases, so that a budget within both loses no more answers than the tolerance.
_UNEQUAL_A_TOLERANCE = 5
_KL_A_TOLERANCE = 0.5


class GenerateSettings(Schema):
    max_new_tokens: NonNegativeInt
    temperature: NonNegativeFloat
    top_k: PositiveInt | None
    top_p: float
    batch_size: PositiveInt
    stop: str | list[str] | None = None
    chat: bool = False


class HarnessSettings(Schema):
    tasks: list[str]
    include_path: str | None
    limit: PositiveInt | None
    num_fewshot: NonNegativeInt | None
    batch_size: PositiveInt
    max_length: int | None = Field(ge=2)
    chat: bool
    generation: dict[str, Any] | None
    metadata: dict[str, Any] | None
    unsafe_code: bool

    @field_validator("tasks", mode="before")
    @classmethod
    def _one_task_is_a_list(cls, tasks: Any) -> Any:
        return [tasks] if isinstance(tasks, str) else tasks


class AgreementLimits(Schema):
    """The limits under `data.verdict=agreement`. One that is null is in proportion to `frontier.tolerance`."""

    unequal: Share | None
    kl: NonNegativeFloat | None

    def limits(self, tolerance: float) -> tuple[float, float]:
        unequal = min(_UNEQUAL_A_TOLERANCE * tolerance, 1) if self.unequal is None else self.unequal
        kl = _KL_A_TOLERANCE * tolerance if self.kl is None else self.kl
        return unequal, kl


class FrontierSettings(Schema):
    bits: list[float] = Field(min_length=1, max_length=64)
    tolerance: Share
    agreement: AgreementLimits
    cases: int = Field(ge=0, le=100_000)
    baselines: list[Literal["s16", "bf16", "int8", "int4"]]
    window: int | None = Field(ge=2, le=MAX_WINDOW)

    @field_validator("bits", mode="before")
    @classmethod
    def _one_budget_is_a_list(cls, bits: Any) -> Any:
        return bits if isinstance(bits, list) else [bits]


class PublishedSettings(Schema):
    adapter: str | None
    calibration: str | None
    checkpoint: str | None


class AuditSettings(Schema):
    replay: bool | Literal["last"]


class QwenSizes(Schema):
    """Every fourth layer attends, and the others have the gated delta rule."""

    layers: int = Field(ge=4)
    d_model: PositiveInt
    mlp: PositiveInt
    heads: PositiveInt
    head_dim: PositiveInt  # which is also the size of the state
    query_heads: PositiveInt
    kv_heads: PositiveInt
    attention_dim: PositiveInt
    vocabulary: PositiveInt


class LlamaCppSettings(Schema):
    folder: str | None
    other_folders: list[str] = Field(default_factory=list)
    geometry: Geometry
    hybrid: QwenSizes | None = None
    dtypes: list[Literal["float32", "bfloat16"]] = Field(min_length=1)
    batches: list[Annotated[int, Field(ge=1, le=256)]]  # llama.cpp holds no more sequences
    pieces: list[PositiveInt] = Field(min_length=1)

    @property
    def folders(self) -> list[str | None]:
        return [*dict.fromkeys([self.folder, *self.other_folders])]


class BenchmarkSettings(Schema):
    parts: list[Literal["shapes", "formats", "hybrids", "llama_cpp", "ragged", "updates", "busy"]] = Field(
        ["shapes", "updates"], min_length=1
    )
    llama_cpp: LlamaCppSettings | None = None
    tokens: PositiveInt
    shapes: list[Literal["base", "mamba2_130m", "nvidia_8b", "qwen3_5", "kimi_linear"]]
    batches: list[PositiveInt]
    prefill: int = Field(ge=8)
    updates: PositiveInt
    gpu_geometry: Geometry | None
    repeats: PositiveInt
    seconds: NonNegativeFloat


class GenerateRunSettings(RunSettings):
    prompt: str | None
    prompts: str | None
    generate: GenerateSettings

    @property
    def asks_as_chat(self) -> bool:
        return self.generate.chat

    def row_files(self) -> dict[str, RowFile]:
        return {"prompts": RowFile(self.prompts, LONG_PROMPTS)}


class HarnessRunSettings(RunSettings):
    lm_eval: HarnessSettings


class FrontierRunSettings(RunSettings):
    frontier: FrontierSettings


class ImportRunSettings(RunSettings):
    published: PublishedSettings


class ReleaseRunSettings(RunSettings):
    release: str | None
    release_revision: str | None


class AuditRunSettings(RunSettings):
    audit: AuditSettings


class BenchmarkRunSettings(AdapterRunSettings):
    """It times the adapter's updates, among other things."""

    benchmark: BenchmarkSettings
