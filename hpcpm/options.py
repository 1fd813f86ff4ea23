"""The types that calls' options share, and how a wrong option is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
)

from hpcpm.errors import InputError, suggest


def read_as(kind: Any, *steps: Any) -> GetPydanticSchema:
    """In ``Annotated``: users pass the annotated type, and it is checked and read as this one."""
    narrow: Any = Annotated[kind, *steps] if steps else kind
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(narrow))


@dataclass(frozen=True)
class Formerly:
    """In ``Annotated``: the value that was in effect before the option had today's default.

    Give it as a result would keep it. Without it, older results are taken to have the default.
    """

    value: Any


#: In ``Annotated``: the option never changes a result's numbers, so a result doesn't keep it.
NO_EFFECT = "no effect"


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | float | int) else value


def _as_plain_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value.item() if isinstance(value, np.generic) else value


def _without_repeats(values: list[Any]) -> list[Any]:
    for place, value in enumerate(values):
        if value in values[:place]:
            raise ValueError(f"{value!r} is given twice")
    return values


OneOrMore = BeforeValidator(_as_list)
Distinct = AfterValidator(_without_repeats)
Count = Annotated[int, BeforeValidator(_as_plain_number)]
Names = Annotated[str | Sequence[str], read_as(list[str], OneOrMore, Distinct)]
Permutations = Annotated[Count, Field(ge=0, le=1_000_000)]
Seed = Annotated[Count, Field(ge=0, lt=2**63)]


@dataclass(frozen=True)
class Estimate:
    """What a call would do, as ``hpcpm check`` shows it."""

    work: str
    cpu_seconds: float | None = None
    worker_bytes: float | None = None
    #: Spent in making the estimate, and so spared to the run.
    compiling_seconds: float = 0


class Settings(BaseModel):
    """Keys and values from a user, refused in plain words when they are wrong."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, arbitrary_types_allowed=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        for key in values:
            if key not in cls.model_fields:
                raise InputError(f"There is no option {key!r}. {suggest(key, cls.model_fields)}")
        try:
            return cls(**values)
        except ValidationError as error:
            raise InputError(_explain(error, values)) from None


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    problems = error.errors()
    place = problems[0]["loc"][:1]
    if problems[0]["type"] == "missing" and len(problems[0]["loc"]) == 1:
        return f"The option {place[0]!r} is required."
    # A union fails once for each of its members.
    reasons = dict.fromkeys(
        problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        for problem in problems
        if problem["loc"][:1] == place
    )
    reason = ", or ".join(reasons).rstrip(".") + "."
    if not place:
        return reason
    given = repr(values.get(str(place[0])))
    shown = given if len(given) <= 80 else f"this {type(values[str(place[0])]).__name__}"
    return f"The option {place[0]!r} can't be {shown}: {reason}"
