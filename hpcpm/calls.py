"""A call is declared once, as a function with a typed signature and a numpydoc docstring.

Its validator, its keys in a job file, its flags and its page of the reference all follow from
that. A parameter's type says what a user may pass. The function's body gets the checked value:

- A path arrives as a ``Path``. In a job file it is relative to that file, unless it is one of the
  type's ``Literal`` words. It stays out of the fingerprint, so the body must hash what it reads.
- Any other conversion or limit goes in ``Annotated``. See ``options.py`` for the usual ones.
"""

import functools
import inspect
import operator
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import (
    Any,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import create_model

from hpcpm.options import Estimate, Settings

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned", covariant=True)


class Options(SimpleNamespace):
    """A call's checked options, for a body that hands them on whole: ``Options(**locals())``."""


class Work(Protocol[Returned]):
    """What the body of an import or a simulation returns."""

    def check(self) -> Estimate:
        """Raise whatever InputError ``run`` would raise before its long work. Write nothing."""

    def run(self) -> Returned: ...


@dataclass(frozen=True)
class Option:
    """One parameter of a call."""

    annotation: Any
    #: The annotation without its conversions and limits.
    plain_type: Any
    default: Any

    @property
    def types(self) -> tuple[Any, ...]:
        return _members(self.plain_type)

    @property
    def marks(self) -> tuple[Any, ...]:
        return getattr(self.annotation, "__metadata__", ())

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def is_path(self) -> bool:
        return os.PathLike[str] in self.types

    @property
    def takes_mapping(self) -> bool:
        return any(get_origin(kind) is Mapping for kind in self.types)

    @property
    def words(self) -> list[Any]:
        """The values that its type spells out."""
        literals = (kind for kind in self.types if get_origin(kind) is Literal)
        return [word for literal in literals for word in get_args(literal)]


class Call:
    """An import or a simulation, as job files and the command line see it."""

    def __init__(
        self, body: Callable[..., Any], check_options: Callable[[Options], None] | None = None
    ) -> None:
        self.name, self.body, self._check_options = body.__name__, body, check_options
        plain_types = get_type_hints(body)
        self.options = {
            name: Option(parameter.annotation, plain_types[name], parameter.default)
            for name, parameter in inspect.signature(body).parameters.items()
        }

    @functools.cached_property
    def _validator(self) -> type[Settings]:
        return _validator_of(self.options)

    def defaults(self) -> Settings:
        """The options that have defaults, as the body would get them."""
        optional = {k: option for k, option in self.options.items() if not option.is_required}
        return _validator_of(optional).parse({})

    def parse(self, given: Mapping[str, Any]) -> Settings:
        """Check the options, alone and together. No data are read."""
        checked = self._validator.parse(given)
        if self._check_options:
            self._check_options(Options(**dict(checked)))
        return checked

    def check(self, options: Settings) -> Estimate:
        return self.body(**dict(options)).check()

    def estimate(self, options: Settings) -> Estimate:
        """``check``, with any timing that would only hold up a run."""
        return self.check(options)

    def run(self, options: Settings) -> Any:
        return self.body(**dict(options)).run()

    def as_function(self, returns: type) -> Callable[..., Any]:
        """What users call. Its signature has the plain types, so that ``help`` reads well."""
        declared = inspect.signature(self.body)
        parameters = [
            parameter.replace(annotation=self.options[name].plain_type)
            for name, parameter in declared.parameters.items()
        ]

        @functools.wraps(self.body)
        def function(*arguments: Any, **keywords: Any) -> Any:
            return self.run(self.parse(declared.bind(*arguments, **keywords).arguments))

        signature = declared.replace(parameters=parameters, return_annotation=returns)
        vars(function).update(__signature__=signature, call=self)
        return function


def call(
    returns: type[Returned], *, check_options: Callable[[Options], None] | None = None
) -> Callable[[Callable[Parameters, Work[Returned]]], Callable[Parameters, Returned]]:
    """Declare an import or a simulation. Its body returns the ``Work``, and users its result.

    ``check_options`` raises InputError for options that don't go together. A job does that for
    every step before it runs the first.
    """
    return lambda body: Call(body, check_options).as_function(returns)


def _validator_of(options: Mapping[str, Option]) -> type[Settings]:
    fields: dict[str, Any] = {}
    for name, option in options.items():
        default = ... if option.is_required else option.default
        fields[name] = _with_paths(option.annotation), default
    return create_model(
        "Options", __base__=Settings, __cls_kwargs__={"validate_default": True}, **fields
    )


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _with_paths(annotation: Any) -> Any:
    """Read ``str | os.PathLike[str]`` as ``Path``."""
    if os.PathLike[str] not in (members := _members(annotation)):
        return annotation
    kept = [Path if kind == os.PathLike[str] else kind for kind in members if kind is not str]
    return functools.reduce(operator.or_, kept)


def summary_of(documented: Any) -> str:
    """A docstring's first paragraph, on one line."""
    return " ".join((inspect.getdoc(documented) or "").split("\n\n")[0].split())


def descriptions_of(documented: Any) -> dict[str, str]:
    """What a docstring's Parameters section says of each, on one line."""
    text = inspect.getdoc(documented) or ""
    section = re.split(r"\n\w[\w ]*\n-+\n", text.partition("Parameters\n----------\n")[2])[0]
    entries = re.findall(r"^\**(\w+).*\n((?: .*\n?|\n)+)", section, re.MULTILINE)
    return {name: " ".join(description.split()) for name, description in entries}
