"""A function's digest follows what it computes, and nothing else."""

import os
import subprocess
import sys

import pandas as pd
import pytest

from hpcpm.store.code_hashing import digest_of_object

SOURCE = """
import dataclasses, functools, re
import numpy as np, pandas as pd
from sklearn.svm import SVC

GRID = {"C": [1, 10], "kernel": {"rbf", "linear", "poly"}}
MODEL, MASK, PATTERN = SVC(gamma=0.5), np.arange(2000) > 1000, re.compile("a+")
TABLE = pd.DataFrame({"site": pd.Categorical(["x", "y"]), "age": [20.0, None]})
UNUSED = 1

@dataclasses.dataclass
class Scaler:
    factor: float = 2.5
    @property
    def half(self):
        return self.factor / 2

@functools.cache
def depth(n):
    return depth(n - 1) + 7 if n else 0

def adding(offset):
    return lambda x: x + offset

shift = functools.partial(adding(11), 13)

def statistic(data, labels, trim=0.1, *, scaler=Scaler()):
    used = [GRID for _ in "ab"], MODEL, MASK, PATTERN, TABLE, shift, depth(3)
    return np.mean(data) if "p" in {"p", "q", "r"} else used
"""


def digest_of(source, file="cell 1"):
    exec(compile(source, file, "exec"), names := {"__name__": "__main__"})
    return digest_of_object(names["statistic"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("np.mean", "np.median"),
        ("[1, 10]", "[1, 100]"),
        ('"poly"', '"sigmoid"'),
        ("gamma=0.5", "gamma=0.6"),
        ("> 1000", "> 1001"),
        ("a+", "b+"),
        ('"y"', '"z"'),
        ("2.5", "3.5"),
        ("factor / 2", "factor * 2"),
        ("+ 7", "+ 8"),
        ("adding(11)", "adding(12)"),
        (", 13", ", 14"),
        ("trim=0.1", "trim=0.2"),
        ("(data, labels,", "(labels, data,"),
    ],
)
def test_a_change_in_anything_that_it_uses_shows(old, new):
    assert digest_of(SOURCE.replace(old, new)) != digest_of(SOURCE)


PRIVATE = """
class Base:
    _LOW = 21
    def trim(self, values):
        return values.clip(None, self._HIGH)

class Trimmer(Base):
    _HIGH, _OWN, _SCALE = 22, 23, 24
    @property
    def bounds(self):
        return self._LOW, self._OWN

def statistic(data, labels):
    return Trimmer().trim(data) * Trimmer._SCALE
"""


@pytest.mark.parametrize("value", ["21", "22", "23", "24"])
def test_a_change_in_a_private_constant_of_a_class_shows(value):
    assert digest_of(PRIVATE.replace(value, "99")) != digest_of(PRIVATE)


ATTRIBUTES = """
import functools
import numpy as np

def helper(x):
    return x * helper._scale

@functools.cache
def cached():
    return cached.offset

@np.errstate(all="ignore")
def quiet():
    return quiet.floor

def statistic(data, labels):
    return helper(data) ** statistic.alpha + cached() + quiet()

statistic.alpha, helper._scale, cached.offset, quiet.floor = 21, 22, 23, 24
"""


@pytest.mark.parametrize("value", ["21", "22", "23", "24"])
def test_a_change_in_an_attribute_of_a_function_shows(value):
    assert digest_of(ATTRIBUTES.replace(value, "99")) != digest_of(ATTRIBUTES)


@pytest.mark.parametrize("holder", [pd.Series, pd.Index, pd.DataFrame, pd.Categorical])
def test_the_order_of_categories_shows(holder):
    kinds = [("ab", False), ("ab", True), ("ba", False), ("ba", True), ("abc", False)]
    each = (pd.Categorical(["a", "b", None], list(order), ordered) for order, ordered in kinds)
    assert len({digest_of_object(holder(values)) for values in each}) == len(kinds)


def test_categories_that_follow_from_the_values_add_nothing():
    """Stored results hold such digests."""
    values = pd.Series(["b", "a", "b"], dtype=object)
    assert digest_of_object(values.astype("category")) == digest_of_object(values)


def test_another_cell_a_comment_or_another_session_changes_nothing():
    moved = "# a note\n\n" + SOURCE.replace("UNUSED = 1", "UNUSED = 2")
    assert digest_of(moved, "cell 9") == digest_of(SOURCE)
    script = f"{SOURCE}\nimport hpcpm.store.code_hashing as h; print(h.digest_of_object(statistic))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    theirs = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert theirs.strip() == digest_of(SOURCE)
