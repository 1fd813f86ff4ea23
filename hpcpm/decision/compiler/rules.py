"""Running a rule once on stand-ins, keeping its arithmetic as plain data, and doing that again.

A model's rule and a task's both change some values on each trial, and share all of this.
"""

import itertools
import linecache
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from hpcpm.decision.compiler.graph import OPERATIONS, Graph
from hpcpm.decision.compiler.scipy_names import LIBRARIES, OURS, Redirection
from hpcpm.decision.compiler.tracing import NOT_A_VALUE, Symbol, unknown_function
from hpcpm.errors import InputError, suggest

#: Its "steps", and by their places whatever it gives. Each value has a "start" and is "learnt".
Rule = dict[str, Any]


class Names(SimpleNamespace):
    """A rule's parameters, or its values."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InputError(
            f"The rule uses {name!r}, which isn't declared. {suggest(name, vars(self))}"
        )

    def __getitem__(self, name: str) -> Any:
        """For a name such as lambda, which can't follow a dot."""
        return getattr(self, name)


class StandIn:
    """A trial, of which a rule can read any column by its name."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __getitem__(self, name: str) -> Any:
        return Symbol(self._graph, self._graph.leaf("column", name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def _number(self, value: Any, what: str) -> Any:
        """As it is now, whatever is written to its table later."""
        symbol = Symbol.of(self._graph, value).copy()
        if symbol.is_table:
            raise InputError(f"In a rule, {what} must be a single number, and not a table.")
        return symbol


class Values:
    """What a rule keeps from trial to trial."""

    def __init__(self, graph: Graph, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise InputError("`values` gives each its start by name, as in {'value': [0, 0]}.")
        self._graph, self._given, self.names = graph, given, Names()
        self.start: list[float] = []
        for name, value in given.items():
            try:
                table = np.array(value, dtype=float)
            except (TypeError, ValueError):
                table = np.array(np.nan)
            if not np.isfinite(table).all():
                raise InputError(
                    f"The value {name!r} must start as a number or a table of numbers."
                )
            leaves = [graph.leaf("value", len(self.start) + entry) for entry in range(table.size)]
            setattr(self.names, name, Symbol(graph, np.reshape(leaves, table.shape)))
            self.start += table.ravel().tolist()

    def learnt(self) -> list[int]:
        """Every entry, as the rule leaves it."""
        after, before = vars(self.names), self._given
        if unknown := [name for name in after if name not in before]:
            advice = suggest(unknown[0], before)
            raise InputError(f"The rule sets {unknown[0]!r}, which isn't a value. {advice}")
        symbols = {name: Symbol.of(self._graph, after[name]) for name in before}
        for name, symbol in symbols.items():
            if symbol.steps.shape != np.shape(before[name]):
                raise InputError(f"The rule changes the shape of the value {name!r}.")
        tables = {name: symbol.memory for name, symbol in symbols.items() if symbol.is_table}
        for one, other in itertools.combinations(tables, 2):
            if np.shares_memory(tables[one], tables[other]):
                raise InputError(
                    f"The rule leaves {one!r} and {other!r} as one table, so in the next trial a "
                    "change to either would change both. Assign a .copy()."
                )
        return [step for symbol in symbols.values() for step in symbol.steps.ravel().tolist()]


def run(graph: Graph, rule: Callable[..., Any], *stand_ins: Any) -> None:
    def as_traced(table: Any) -> Symbol | None:
        is_traced = isinstance(table, Symbol) or any(
            isinstance(entry, Symbol) for entry in np.asarray(table, object).flat
        )
        return Symbol.of(graph, table) if is_traced else None

    try:
        Redirection(as_traced)(rule)(*stand_ins)
    except (InputError, AttributeError, IndexError, TypeError, ValueError) as error:
        if (cause := _cause_of(error)) is None:
            raise
        raise InputError(f"{cause}{_place_of(error)}") from error


def _cause_of(error: Exception) -> str | None:
    """What a user did, where NumPy or SciPy met a stand-in and can only say that they failed."""
    frames, text = [frame for frame, _ in traceback.walk_tb(error.__traceback__)], str(error)
    for frame in frames:
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
        if module.startswith("scipy.") and name in OURS:
            return (
                f"A rule can call SciPy's {name} itself, or from a function that it calls by "
                "name, but not through an object or a list. Move the call to such a function."
            )
        if module.startswith("scipy.stats"):
            return str(unknown_function(f"scipy.stats' {name}"))
    if isinstance(error, InputError):
        return text
    if isinstance(error, AttributeError) and isinstance(error.obj, Symbol):
        return str(unknown_function(f".{error.name}"))
    if "loop of ufunc" in text or ("setting an array element" in text and "shape" not in text):
        return "In a rule, make a table from numbers with numpy.stack."
    if isinstance(error, IndexError):
        if "only integers" in text or "arrays used as indices" in text:
            return NOT_A_VALUE  # NumPy has swallowed this refusal
        return f"An index in the rule doesn't fit its table: {text}."
    if isinstance(error, ValueError) and re.search("shape|dimension", text):
        shapes = re.findall(r"\([\d, ]*\)", text)
        detail = " and ".join(shapes) if len(shapes) == 2 else text.rstrip(".")
        return f"The shapes of the rule's tables don't fit together: {detail}."
    if isinstance(error, TypeError) and len(frames) == 1:
        return f"A model's rule takes (p, q, trial), a task's (world, trial): {text}."
    if isinstance(error, TypeError) and "Symbol" in text:
        return f"A rule's tables take only some of NumPy's options: {text.replace('Symbol.', '')}."
    return None


def _place_of(error: Exception) -> str:
    """A sentence on the last line of the user's own code that ran, if any did."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in LIBRARIES:
            code = frame.f_code
            source = linecache.getline(code.co_filename, line).strip()
            where = f" That is in {code.co_name}, at line {line} of {Path(code.co_filename).name}"
            return f"{where}: {source}" if source else f"{where}."
    return ""


def kept_steps(graph: Graph, *groups: Iterable[int]) -> tuple[list[list[Any]], dict[int, int]]:
    """The steps that each group of results needs, a group's after the last's; and their places."""
    needed = dict.fromkeys(number for group in groups for number in graph.needed_for(group))
    place = {number: place for place, number in enumerate(needed)}
    steps = [
        [operation, *(map(place.get, arguments) if operation in OPERATIONS else arguments)]
        for operation, *arguments in (graph.steps[number] for number in needed)
    ]
    return steps, place


def check_record(rule: Rule, counts: Mapping[str, int]) -> None:
    """Raise ValueError unless each step of a stored rule is one that tracing could have made.

    ``counts`` has how many leaves there are of each numbered kind.
    """
    for place, (operation, *arguments) in enumerate(rule["steps"]):
        if operation in OPERATIONS or operation in counts:
            size, end = (
                (1, counts[operation]) if operation in counts else (OPERATIONS[operation], place)
            )
            is_sound = len(arguments) == size and all(each in range(end) for each in arguments)
        else:
            kinds: dict[str, Any] = {"constant": int | float, "column": str, "fact": str}
            is_sound = len(arguments) == 1 and isinstance(arguments[0], kinds.get(operation, ()))
        if not is_sound:
            raise ValueError(f"step {place} is {[operation, *arguments]}")


def needed_for(rule: Rule, places: Iterable[int]) -> list[int]:
    graph = Graph()
    graph.steps = rule["steps"]
    return graph.needed_for(places)


def names_read(rule: Rule, places: Iterable[int]) -> list[str]:
    """The columns and facts of the same trial that these steps depend on."""
    steps = (rule["steps"][place] for place in needed_for(rule, places))
    return [step[1] for step in steps if step[0] in ("column", "fact")]


def replay(
    rule: Rule, graph: Graph, leaf: Callable[[str, Any], Any], places: list[int]
) -> list[Any]:
    """Some of a rule's steps, worked out again from other leaves."""
    numbers: dict[int, int] = {}
    for place in needed_for(rule, places):
        operation, *arguments = rule["steps"][place]
        if operation == "constant":
            numbers[place] = graph.constant(*arguments)
        elif OPERATIONS.get(operation) == len(arguments):
            numbers[place] = graph.apply(operation, *(numbers[earlier] for earlier in arguments))
        else:
            numbers[place] = int(Symbol.of(graph, leaf(operation, *arguments)).steps)
    return [Symbol(graph, numbers[place]) for place in places]
