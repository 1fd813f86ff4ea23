"""Numbers and names, written the same way in the figures and on the page."""

RHO = "\N{GREEK SMALL LETTER RHO}"
SCORE_NAMES = {"rho": RHO, "auc": "AUC"}
USUAL_CLASSES = ("first class", "second class")
CRITERION_NAMES = {
    "iaic": "iAIC",
    "ibic": "iBIC",
    "iaic_sampled": "sampled iAIC",
    "ibic_sampled": "sampled iBIC",
}


def p_text(p: float) -> str:
    """Three decimals, and more where those would round to 0, or down to 0.05."""
    if p < 0.0005:
        return f"{p:.2g}"
    return f"{p:.5g}" if 0.05 < p < 0.0505 else f"{p:.3f}"


def score_text(score: float) -> str:
    return f"{score:z.3f}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{when(count != 1, 's')}"


def when(condition: object, words: str) -> str:
    return words if condition else ""


def scored_name(outcome: str, column: str | None) -> str:
    """Both names, if a validation scored an outcome's model against another column."""
    return outcome if column in (None, outcome) else f"{column} from predicted {outcome}"


def arm_name(model: str = "", connectome: str = "") -> str:
    """A learner, a connectome, or the one on the other."""
    return " on ".join(filter(None, [model.replace("_", " "), connectome]))
