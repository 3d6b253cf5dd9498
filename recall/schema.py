"""The base of every settings group and stored document: unknown keys and wrong types are errors."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from recall.errors import InputError

Beta = Annotated[float, Field(ge=0, lt=1)]  # the decay of a running average
Share = Annotated[float, Field(ge=0, le=1)]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def parse(cls, data: Any, source: str) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = dict.fromkeys(_describe(problem) for problem in error.errors())
            raise InputError(f"{source}: {'; '.join(problems)}") from None

    def changed(self, changes: dict[str, Any], source: str = "bad setting") -> Self:
        """Returns a checked copy, with the nested `changes` laid over it."""
        return self.parse(overlaid(self.plain(), changes), source)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}"
    message = problem["msg"].removeprefix("Value error, ")
    value = "" if isinstance(problem["input"], dict) else f"={problem['input']!r}"
    return f"{key}{value}: {message}" if key else message


def overlaid(current: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Returns `stored` laid over `current`, so that a key which an earlier release lacked keeps today's default."""
    nested = {
        k: overlaid(current[k], v)
        for k, v in stored.items()
        if isinstance(v, dict) and isinstance(current.get(k), dict)
    }
    return current | stored | nested
