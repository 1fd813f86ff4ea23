"""A trial's responses, and how a compiled loop reads what happened in it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcpm.decision.compiler.tracing import Symbol

#: Each takes two bits of one 32-bit number.
MOST_RESPONSES = 12


class Response(NamedTuple):
    """Something that the subject decides."""

    kind: str  # one of KINDS
    columns: tuple[str, ...]  # a choice, a number, or a choice and its time
    options: int  # 0 if it is no choice
    made_if: str  # the fact without which it adds nothing to the likelihood


class TrialLayout(NamedTuple):
    """How a loop reads a trial. Facts are the bits of a row's first number, or follow from them.

    They share one number because the likelihood gathers it lane by lane.
    """

    task: str  # "" unless the layout is a task's own
    responses: tuple[Response, ...]
    facts: Mapping[str, Sequence[int]]  # those that a rule can read, and what each can be
    learns_if: str  # the fact without which a trial changes no value
    bits: tuple[str, ...]  # from the lowest
    differences: Mapping[str, tuple[str, str]] = {}  # facts that are one bit less another
    #: A task's own layout is that of the rules which state its responses by these methods.
    short_forms: tuple[str, ...] = ()
    events: tuple[str, ...] = ()  # what happens in its trial, in order
    signs_before: Mapping[str, str] = {}  # facts that are a choice of the last trial, as -1 or 1

    @classmethod
    def of(cls, stated: list[list[Any]]) -> "TrialLayout":
        """The layout for any responses, each as its kind, its number of options and its columns."""
        responses = tuple(
            Response(kind, tuple(columns), options, f"{columns[0]} made")
            for kind, options, *columns in stated
        )
        binary = [response.columns[0] for response in responses if response.options == 2]
        bits = ("complete", "trial teaches", *(response.made_if for response in responses), *binary)
        return cls("", responses, dict.fromkeys(["complete", *binary], (0, 1)), bits[1], bits)

    def pack(self, facts: Mapping[str, np.ndarray]) -> np.ndarray:
        kind = np.min_scalar_type(2 ** len(self.bits) - 1)
        packed = np.zeros(facts[self.learns_if].shape, kind)
        for bit, name in enumerate(self.bits):
            packed |= facts[name].astype(kind) << bit
        return packed.astype(float)

    def unpack(self, packed: Symbol) -> dict[str, Any]:
        facts = {name: packed.apply("bit", packed, 2**bit) for bit, name in enumerate(self.bits)}
        return facts | {name: facts[a] - facts[b] for name, (a, b) in self.differences.items()}
