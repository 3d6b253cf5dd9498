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

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}"
    message = problem["msg"].removeprefix("Value error, ")
    value = "" if isinstance(problem["input"], dict) else f"={problem['input']!r}"
    return f"{key}{value}: {message}" if key else message
