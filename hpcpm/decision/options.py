"""The options that fits, recoveries and power analyses share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, PlainSerializer

from hpcpm.decision.hierarchy.e_step import expect
from hpcpm.decision.hierarchy.em import EStep, Fit, fit_plain, fit_robust
from hpcpm.decision.hierarchy.population import Cohort, Population
from hpcpm.decision.hierarchy.sampling.hyperpriors import GivenPriors
from hpcpm.decision.hierarchy.sampling.rounds import Request
from hpcpm.decision.model import Model, as_model
from hpcpm.options import Count, Formerly, Settings, read_as

_FEWEST_DRAWS = 50  # with fewer, the prior's tenth of them is next to none


def _none_or_enough(draws: int) -> int:
    if 0 < draws < _FEWEST_DRAWS:
        raise ValueError(f"it should be 0, or at least {_FEWEST_DRAWS}")
    return draws


def _name(model: str | Model) -> str:
    return model if isinstance(model, str) else model.name


def _with_distinct_names(models: list[str | Model]) -> list[str | Model]:
    names = [_name(model) for model in models]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two models are named {repeated[0]!r}")
    return models


_Width = Annotated[float, Field(ge=1e-6, le=1e12)]
Algorithm = Annotated[Literal["sampled", "robust", "plain"], Formerly("robust")]
Covariance = Literal["diagonal", "full"]
DrawCount = Annotated[Count, Field(ge=0, le=100_000), AfterValidator(_none_or_enough)]
# A name stays a name, since it may be that of an earlier fit's own model. See `priors.py`.
GivenModel = Annotated[
    str | Model,
    BeforeValidator(lambda given: given if isinstance(given, str) else as_model(given)),
    PlainSerializer(_name),
]
GivenModels = Annotated[
    str | Model | Sequence[str | Model],
    read_as(
        list[GivenModel],
        BeforeValidator(lambda given: [given] if isinstance(given, str | Model) else given),
        AfterValidator(_with_distinct_names),
        Field(min_length=1),
    ),
]


class _Hyperprior(Settings):
    mean: tuple[FiniteFloat, _Width] | None = None
    sd: _Width | None = None


def _as_hyperprior(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError('each parameter needs a mapping such as {"mean": (0, 1), "sd": 0.2}')
    return _Hyperprior.parse(given).model_dump(mode="json", exclude_none=True)


HyperpriorsOption = Annotated[
    Mapping[str, Mapping[str, Any]],
    read_as(dict[str, Annotated[dict[str, Any], BeforeValidator(_as_hyperprior)]]),
]
Fixed = Annotated[Mapping[str, float], read_as(dict[str, FiniteFloat])]


class FitSettings(NamedTuple):
    """How a population is fitted."""

    algorithm: str = "sampled"
    full: bool = False
    draws: int = 0
    seed: int = 0
    hyperpriors: GivenPriors = None

    @classmethod
    def of(cls, options: Any) -> "FitSettings":
        return cls(options.algorithm, options.covariance == "full", options.draws, options.seed)

    @property
    def is_sampled(self) -> bool:
        return self.algorithm == "sampled"

    def em(self, cohort: Cohort, expect: EStep = expect) -> Fit:
        return (fit_plain if self.algorithm == "plain" else fit_robust)(cohort, self.full, expect)

    def request(self, cohort: Cohort, prior: Population | None = None, *study: int) -> Request:
        return Request(cohort, self.full, self.hyperpriors, prior, self.seed, study)
