"""A traced rule computes what the same rule does on plain NumPy numbers, or is refused."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest

import hpcpm

EVENTS = ("choice1", "state", "choice2", "reward")
START = {
    "first": [0.1, 0.4],
    "seen": [0.7, 0.2],
    "second": [[0.3, 0.9], [0.5, 0.8]],
    "level": 0.6,
    "last": 0,
}
NATURAL = {"x": 0.83, "y": 0.37}


@pytest.fixture(scope="module")
def trials():
    return hpcpm.simulate_trials(3, 25, groups=1, conditions=1)


def rule_of(*lines):
    """Every value reaches a choice, so no lost update can hide."""
    body = [
        "held = q.first @ [1, -2] + q.seen @ [-3, 1] + (q.second @ [2, -1]) @ [1, -3] + q.level",
        "trial.first_choice(p.x * np.tanh(held / 9))",
        "trial.second_choice(p.y * (q.second[trial.state, 1] - q.second[trial.state, 0]) / 9)",
        *lines,
    ]
    names = {"np": np, "copy": copy}
    exec("def rule(p, q, trial):\n" + "".join(f"    {line}\n" for line in body), names)
    return names["rule"]


def plain_loglik(rule, trials):
    totals = []
    for session in np.stack([trials[name].values for name in EVENTS], axis=2).tolist():
        values = {k: np.array(v, float) if np.ndim(v) else v for k, v in START.items()}
        q, previous, odds = SimpleNamespace(**values), 0, []
        for events in session:
            trial = SimpleNamespace(**dict(zip(EVENTS, events, strict=True)), previous=previous)
            trial.first_choice = trial.second_choice = odds.append
            rule(SimpleNamespace(**NATURAL), q, trial)
            previous = 2 * trial.choice1 - 1
        signs = 1 - 2 * np.array(session)[:, [0, 2]].ravel()
        totals.append(-np.logaddexp(0, signs * odds).sum())
    return totals


def model_of(rule):
    return hpcpm.Model("mine", rule, dict.fromkeys(NATURAL, "linear"), START)


def assert_as_numpy(trials, *lines):
    rule = rule_of(*lines)
    ours = hpcpm.loglik(trials, model_of(rule), NATURAL)
    np.testing.assert_allclose(ours, plain_loglik(rule, trials), 1e-10, err_msg="\n".join(lines))


@pytest.mark.parametrize(
    "lines",
    [
        "row = q.second[trial.state]; row *= 1 - p.x",
        "row = q.second[trial.state]; q.second *= p.x; q.level = row[0]",
        "q.second[trial.state][trial.choice2] = trial.reward",
        "column = q.second[None, :, trial.choice2]; column[0, trial.state] += p.y",
        "entry = q.first[trial.choice1, ...]; entry += p.y",
        "entry = q.first[trial.choice1]; entry += p.y; level = q.level; level *= 2",
        "q.level += trial.reward; q.level %= 2; q.first[trial.state] //= 0.25; q.seen %= 0.5",
        "q.first += trial.reward; np.clip(q.first, 0, 2, out=q.first)",
        "np.multiply(q.first, p.x, out=q.second[trial.state])",
        "total = q.second[:1].sum(axis=0); total += 1",
        "old = copy.copy(q.first); q.first *= p.x; q.seen = old",
        "old = copy.deepcopy(q.first); old *= p.x * 7; q.seen = old",
        "old = np.array(q.first); old *= 0.5; q.seen[:] = old",
        "total = np.zeros(2); total += q.first; total[trial.state] *= p.x; q.seen = total",
        "q.first, q.seen = q.seen, q.first; q.first[trial.choice1] *= p.x",
        "q.first, q.seen = q.second * p.x; q.second[trial.state] += p.y",
    ],
)
def test_views_and_in_place_changes_are_numpys(trials, lines):
    assert_as_numpy(trials, lines)


def random_lines(draw):
    """Statements that name views and copies, and write through them in every way."""
    names = {"number": [], "row": [], "table": []}

    def index():
        data = ["trial.choice1", "trial.state", "trial.choice2", "1 - trial.reward"]
        return draw.choice([*data, "trial.previous", "q.last", "0", "1"])

    def place(kind):
        """Something that can be assigned to."""
        if kind == "number":
            return draw.choice([f"{part('row')}[{index()}]", f"q.second[{index()}, {index()}]"])
        if kind == "row":
            table = part("table")
            return draw.choice([f"{table}[{index()}]", f"{table}[:, {index()}]", "q.first[::-1]"])
        return f"{part('table')}[{draw.choice([':', '...', '::-1', ':, ::-1'])}]"

    def part(kind):
        own = {"number": ["q.level"], "row": ["q.first", "q.seen"], "table": ["q.second"]}[kind]
        return place(kind) if draw.random() < 0.35 else draw.choice(own + 2 * names[kind])

    def value(kind):
        """It stays between 0 and 1, or nearly."""
        one, other = part(kind), part(draw.choice([kind, "number"]))
        forms = [f"p.x * {one}", f"({one} + {other}) / 2", f"np.maximum({one}, {other}) + 0", "p.y"]
        return draw.choice([one, *forms, f"np.tanh({one} + trial.reward)"])

    for line in range(8):
        kind = draw.choice(["number", "row", "row", "table"])
        target = draw.choice([place(kind), part(kind)])
        statement = draw.choice(["name", "name", "assign", "change", "change", "out"])
        if statement == "name":
            yield f"n{line} = {draw.choice([place(kind), target, f'1 * {target}'])}"
            names[kind].append(f"n{line}")
        elif statement == "assign":
            yield f"{place(kind)} = {value(kind)}"
        elif statement == "out" and kind != "number":
            yield f"np.tanh({part(kind)}, out={target})"
        else:
            forms = ["+= {} / 50", "-= {} / 50", "*= np.tanh({})", "/= 1 + abs({})"]
            yield f"{target} {draw.choice(forms).format(value(kind))}"
    yield "q.last = trial.choice2"


@pytest.mark.parametrize("seed", range(60))
def test_a_random_rule_matches_plain_numpy(trials, seed):
    assert_as_numpy(trials, *random_lines(random.Random(seed)))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("q.first[trial.choice1] += 1; q.seen = q.first", "as one table"),
        ("q.seen = q.second[trial.state]", "as one table"),
        ("own = np.ones((2, 2)); row = own[0]; row *= p.x; q.second = own", "changed in place"),
        ("q.second = np.where(q.second > 0, p.x, -np.inf)", "Use a large number"),
        ("np.multiply(q.level, p.x, out=q.level)", "must be a table"),
        ("q.level = q.first[q.first > 0.2].sum()", "For a mask"),
    ],
)
def test_a_change_that_would_be_lost_is_refused(lines, message):
    with pytest.raises(hpcpm.InputError, match=message):
        model_of(rule_of(lines))


def test_a_write_through_asarray_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        model_of(rule_of("same = np.asarray(q.first); same *= 0.5"))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("q.level = q.first[trial.choice1 + 1]", "can be 2"),
        ("q.first[trial.choice1 + trial.state] = 1", "can be 2"),
        ("q.level = q.first[trial.choice1 - 2]", "can be -2"),
        ("q.level = q.first[(trial.previous + 1) / 2]", "can be 0.5"),
        ("q.level = q.first[np.where(trial.number > 9, 3, 0)]", "can be 3"),
        ("q.level = q.first[q.last]; q.last += trial.reward", "can be 2"),
        (
            "q.seen[0] = q.first[q.last]; q.last = q.level > 9; q.last *= 2; q.level += 1",
            "can be 2",
        ),
        ("q.level = q.first[q.last]; q.last = p.x * trial.stake", "any number"),
        ("q.level = q.first[p.x]", "any number"),
        ("q.level = q.first[2]", "doesn't fit its table"),
    ],
)
def test_an_index_that_can_leave_its_table_is_refused(lines, message):
    with pytest.raises(hpcpm.InputError, match=message):
        model_of(rule_of(lines))


@pytest.mark.parametrize(
    "index",
    [
        "trial.choice1 * trial.state + (1 - trial.choice1) * (1 - trial.state)",
        "np.minimum(trial.choice1 + trial.state, 1)",
        "abs(trial.choice1 - trial.state)",
        "trial.choice1 - 1",
        "1 * (q.first[1] > q.first[0])",
        "1 - q.last",
    ],
)
def test_an_index_that_stays_inside_is_kept(trials, index):
    assert_as_numpy(trials, f"q.first[{index}] += p.y / 3", "q.last = trial.state")


@pytest.mark.parametrize(
    "lines",
    [
        "q.level = (trial.choice1 + trial.state) & trial.reward",
        "q.level = trial.reward | trial.previous",
        "q.level = trial.number & 1",
        "q.level = ~trial.previous",
        "q.level = q.last & 1; q.last += trial.reward",
        "q.level = np.logical_and(trial.reward, p.x)",
    ],
)
def test_logic_on_other_numbers_than_0_and_1_is_refused(lines):
    with pytest.raises(hpcpm.InputError, match="only be 0 or 1"):
        model_of(rule_of(lines))


def test_logic_on_truths_is_numpys(trials):
    assert_as_numpy(
        trials,
        "q.level = (q.last & trial.reward | (1 - trial.state)) * p.x",
        "q.last = 1 * np.logical_or(trial.previous, ~(q.first[0] > q.level))",
    )


def test_logic_on_a_column_needs_it_to_be_0_or_1(trials):
    model = model_of(rule_of("q.level = trial.cue & trial.state"))
    ours = hpcpm.loglik(trials.assign(cue=trials.reward), model, NATURAL)
    expected = plain_loglik(rule_of("q.level = trial.reward & trial.state"), trials)
    np.testing.assert_allclose(ours, expected, 1e-10)
    with pytest.raises(hpcpm.InputError, match="cue, which isn't always 0 or 1"):
        hpcpm.loglik(trials.assign(cue=2 * trials.reward), model, NATURAL)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("q.first = q.first + np.ones(3)", r"don't fit together: \(2,\) and \(3,\)"),
        ("q.first[:] = q.second.flatten()", r"don't fit together: \(4,\) and \(2,\)"),
        ("q.level = np.stack([q.first, q.level]).sum()", "don't fit together"),
        ("q.level = (q.first + [q.seen, q.level]).sum()", "don't fit together"),
        ("q.level = q.first @ q.seen[:1]", "don't fit together"),
        ("q.level = q.first.std(ddof=1)", "only some of NumPy's options.*ddof"),
        ("q.level = max(q.first[0], 0)", "Python's max"),
    ],
)
def test_a_refusal_names_the_cause_and_the_rules_line(lines, cause):
    with pytest.raises(hpcpm.InputError, match=f"{cause}.* in rule, at line 5 "):
        model_of(rule_of(lines))


def test_products_of_larger_tables_are_numpys(trials):
    assert_as_numpy(
        trials,
        "both = np.stack([q.second, q.second * q.first])",
        "q.second = (both @ both)[0] / 4 + np.outer(q.second, q.seen)[1:3] * trial.reward / 4",
    )
