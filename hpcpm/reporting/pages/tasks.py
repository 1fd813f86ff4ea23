"""What pages say of a decision task, and a fit's predictive checks."""

from hpcpm import figures
from hpcpm.decision.tasks import DEFAULT_TASK, TASK_OF_MODEL, TASKS
from hpcpm.decision.tasks.paradigm import Paradigm
from hpcpm.figures.lookup import rows_where
from hpcpm.figures.words import counted, when
from hpcpm.reporting.page import Page, in_words
from hpcpm.reporting.references import MODELS

# An interval has no width if every agent does the same, and people may do just that too.
_ROUNDING = 1e-9


def task_of_page(page: Page) -> Paradigm:
    """A result that doesn't say is of the two-step task."""
    return TASKS.get(page.result.attrs.get("task", DEFAULT_TASK.name), Paradigm({}))


def cited_task(page: Page) -> str:
    task = task_of_page(page)
    return f"{task.title} {page.cite('daw2011')}" if task is DEFAULT_TASK else task.title


def cited_model(page: Page, name: str) -> str:
    if name in MODELS:
        return f"{name} {page.cite(name)}"
    if name not in TASK_OF_MODEL:
        return f"our own {name}"
    return name if TASK_OF_MODEL[name] is DEFAULT_TASK else f"{name} {page.cite('hbayesdm')}"


def played(page: Page) -> str:
    """For a simulated study."""
    description = page.result.attrs.get("played")
    return f"The agents played {description}." if description else ""


def _agents(page: Page) -> str:
    # Before a fit said what was played, it was always the standard two-step task.
    about = page.result.attrs.get("environment", {"description": "the standard two-step task"})
    return (
        "As a check, simulated players (agents) with each session's fitted parameters played "
        f"{about['description']}."
    )


def checks_sentence(page: Page) -> str:
    was_simulated = len(page.result.attrs.get("not_simulated", ())) < len(page.tables["comparison"])
    return when(was_simulated, _agents(page))


def add_checks(page: Page, best: str) -> None:
    page.section("Choices")
    reasons, task = dict(page.result.attrs.get("not_simulated", ())), task_of_page(page)
    for reason in dict.fromkeys(reasons.values()):
        models = in_words(model for model in reasons if reasons[model] == reason)
        page.note(f"Nothing was simulated from {models}. {reason}")
    agents = when(best not in reasons, f" {_agents(page)}")
    if "checks" in page.tables:
        page.paragraph(_against_chance(page, best), when(best not in reasons, _misfits(page, best)))
    if "stays" in page.tables:
        caption = (
            "The chance of repeating a first choice, by the previous trial's reward and "
            "transition: the mean over sessions with its standard error. Model-free learning makes "
            f"both lines fall, and model-based learning makes them cross.{agents}"
            + when(agents and "checks" in page.tables, " A grey bar is their 95% interval.")
        )
        page.figure("stays", caption, figures.stays, best)
        page.table("stays", "The stay probabilities of every model.", folded=True)
    else:
        caption = f"What people did, as the mean over sessions.{agents} {task.meaning}"
        page.figure("checks", caption.rstrip(), figures.checks, best)
        page.table("checks", "The predictive checks of every model.", folded=True)


def _against_chance(page: Page, best: str) -> str:
    shares = rows_where(page.tables["sessions"], model=best)["pseudo_r2"].dropna()
    if shares.empty:
        return ""
    return (
        f"Against guessing, {best} had a median pseudo-R² of {shares.median():.2f}, and did "
        f"better in {(shares > 0).sum():,} of {counted(len(shares), 'session')}."
    )


def _misfits(page: Page, best: str) -> str:
    checks = rows_where(page.tables["checks"], model=best).dropna(subset=["observed", "lower"])
    lower, upper = checks["lower"] - _ROUNDING, checks["upper"] + _ROUNDING
    outside = checks[~checks["observed"].between(lower, upper)]
    names = f" ({in_words(outside['measure'].unique())})" if len(outside) else ""
    return (
        f"People were outside its agents' 95% interval in {len(outside):,} of "
        f"{counted(len(checks), 'check')}{names}."
    )
