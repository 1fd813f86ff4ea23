"""CPM one edge and one fold at a time, from SciPy, statsmodels and scikit-learn."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import statsmodels.api as sm
from scipy import special, stats
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.preprocessing import StandardScaler


def residuals(values, covariates, training):
    """Everyone's residuals, with weights from the training subjects."""
    design = sm.add_constant(covariates, has_constant="add")
    return values - design @ sm.OLS(values[training], design[training]).fit().params


def edge_tests(edges, outcome, correlation="spearman", confounds=None):
    """r and p for each edge, and NaN for a constant or incomplete one."""
    if confounds is None:
        test = stats.spearmanr if correlation == "spearman" else stats.pearsonr
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", stats.ConstantInputWarning)
            return np.array([tuple(test(edge, outcome)) for edge in edges.T]).T
    if correlation == "spearman":
        edges, outcome, confounds = (stats.rankdata(v, axis=0) for v in (edges, outcome, confounds))
    found = np.full((2, edges.shape[1]), np.nan)
    for place, edge in enumerate(edges.T):
        if np.ptp(edge) > 0:
            fit = sm.OLS(outcome, sm.add_constant(np.column_stack([edge, confounds]))).fit()
            t = fit.tvalues[1]
            found[:, place] = t / np.sqrt(t**2 + fit.df_resid), fit.pvalues[1]
    return found


def rounded(values):
    """Makes ties of the values that are equal in exact arithmetic."""
    return np.array([float(f"{value:.13e}") for value in values])


def spearman(predicted, observed):
    predicted, observed = rounded(predicted), rounded(observed)
    if np.ptp(predicted) == 0 or np.ptp(observed) == 0:
        return 0.0
    return stats.spearmanr(predicted, observed).statistic


def partial_spearman(predicted, observed, covariates):
    if np.ptp(predicted) == 0 or np.ptp(observed) == 0:
        return 0.0
    ranks, everyone = stats.rankdata(covariates, axis=0), np.ones(len(observed), bool)
    left = (residuals(stats.rankdata(rounded(v)), ranks, everyone) for v in (predicted, observed))
    return stats.pearsonr(*left).statistic


def ridge_at_each(penalties, x, y, covariates, rows):
    """Everyone's predictions (subject, penalty) from these rows, and what they are of."""
    if covariates is not None:
        x, y = (
            v - LinearRegression().fit(covariates[rows], v[rows]).predict(covariates)
            for v in (x, y)
        )
    targets = np.tile(y[rows, None], len(penalties))
    return Ridge(penalties, solver="svd").fit(x[rows], targets).predict(x), y


def best_penalty(x, y, covariates, penalties):
    """The covariates and the ridge are both refitted for each subject left out."""
    errors = 0
    for left_out in range(len(y)):
        predicted, own = ridge_at_each(penalties, x, y, covariates, np.arange(len(y)) != left_out)
        errors += (predicted[left_out] - own[left_out]) ** 2
    return penalties[np.argmin(errors)]


@dataclass
class Fit:
    positive: np.ndarray
    negative: np.ndarray
    predicted: np.ndarray  # (network, subject), for everyone
    observed: np.ndarray


@dataclass
class Cpm:
    edges: np.ndarray  # (subject, edge)
    correlation: str = "spearman"
    threshold: float = 0.01
    sparsity: float | None = None
    model: str = "linear"
    binary: bool = False
    missing: str = "drop"
    confounds: np.ndarray | None = None
    without: np.ndarray = field(default_factory=lambda: np.arange(0))

    def select(self, edges, outcome, training):
        confounds = None if self.confounds is None else self.confounds[training]
        r, p = edge_tests(edges[training], outcome[training], self.correlation, confounds)
        usable = np.isfinite(edges).all(axis=0)
        r[~usable], r[self.without] = np.nan, np.nan
        if self.sparsity is None:
            return (p < self.threshold) & (r > 0), (p < self.threshold) & (r < 0)
        r, count = r.round(12), round(self.sparsity * usable.sum())
        ordered = np.sort(r[np.isfinite(r)])
        return r >= ordered[-count], r <= ordered[count - 1]

    def fit(self, outcome, training, chosen=None):
        edges = self.edges.astype(float)
        if self.missing == "mean":
            means = np.nanmean(edges[training], axis=0).astype(np.float32)
            edges = np.where(np.isnan(edges), means, edges)
        positive, negative = chosen or self.select(edges, outcome, training)
        plus, minus = (edges[:, kept].sum(axis=1, keepdims=True) for kept in (positive, negative))
        if self.model == "ridge":
            predictors = [edges[:, kept] for kept in (positive, negative, positive | negative)]
        else:
            both = np.hstack([plus, minus]) if self.model == "two_slopes" else plus - minus
            predictors = [plus, minus, both]
        return Fit(positive, negative, *self.predict_each(predictors, outcome, training))

    def predict_each(self, predictors, outcome, training):
        predictors = [x[:, np.ptp(x[training], axis=0) > 0] for x in predictors]
        if self.confounds is not None:
            if not self.binary:
                outcome = residuals(outcome, self.confounds, training)
            predictors = [
                np.transpose([residuals(v, self.confounds, training) for v in x.T])
                for x in predictors
            ]
        return np.array([self.predict(x, outcome, training) for x in predictors]), outcome

    def predict(self, predictors, outcome, training):
        if not predictors.size:
            return np.full(len(outcome), outcome[training].mean())
        scaled = StandardScaler().fit(predictors[training]).transform(predictors)
        if self.binary:
            model = LogisticRegression(solver="newton-cholesky", tol=1e-12)
            return model.fit(scaled[training], outcome[training]).predict_proba(scaled)[:, 1]
        if self.model == "ridge":
            model = RidgeCV(penalties := np.logspace(-1, 6, 15))
            if self.confounds is not None:
                confounds = self.confounds[training]
                model = Ridge(
                    best_penalty(scaled[training], outcome[training], confounds, penalties)
                )
            return model.fit(scaled[training], outcome[training]).predict(scaled)
        design = sm.add_constant(predictors)
        return design @ sm.OLS(outcome[training], design[training]).fit().params

    def repeat(self, outcome, fold_of, fit=None):
        """Subjects with a negative fold take no part."""
        folds = np.unique(fold_of[fold_of >= 0])
        tests = [fold_of == fold for fold in folds]
        fit = fit or (lambda outcome, training, _: self.fit(outcome, training))
        fits = [fit(outcome, ~test & (fold_of >= 0), place) for place, test in enumerate(tests)]
        return Repeat(fits, tests, self.binary)


@dataclass
class JointCpm(Cpm):
    """`edges` is a list of connectomes, which each select their own."""

    def fit(self, outcome, training):
        chosen = [
            Cpm(**vars(self) | {"edges": e}).select(e.astype(float), outcome, training)
            for e in self.edges
        ]
        plus, minus = (
            np.column_stack(
                [
                    e[:, own[sign]].sum(axis=1, dtype=float)
                    for e, own in zip(self.edges, chosen, strict=True)
                ]
            )
            for sign in (0, 1)
        )
        positive, negative = np.hstack(chosen)
        if self.model == "ridge":
            whole = Cpm(**vars(self) | {"edges": np.hstack(self.edges)})
            return whole.fit(outcome, training, (positive, negative))
        both = np.hstack([plus, minus]) if self.model == "two_slopes" else plus - minus
        return Fit(positive, negative, *self.predict_each([plus, minus, both], outcome, training))


@dataclass
class KernelRidge(Cpm):
    """Ridge on each subject's z-scores, refitted for each subject left out. `edges` is a list."""

    def features(self, training):
        parts = []
        for edges in (np.delete(edges, self.without, axis=1).astype(float) for edges in self.edges):
            if self.missing == "mean":
                means = np.nanmean(edges[training], axis=0).astype(np.float32)
                edges = np.where(np.isnan(edges), means, edges)
            edges = edges[:, np.isfinite(edges).all(axis=0)]
            parts.append(stats.zscore(edges, axis=1) / np.sqrt(edges.shape[1] * len(self.edges)))
        return np.hstack(parts)

    def fit(self, outcome, training):
        features, penalties = self.features(training), np.logspace(3, -4, 15)
        covariates = self.confounds(training) if callable(self.confounds) else self.confounds
        known = None if covariates is None else covariates[training]
        penalty = best_penalty(features[training], outcome[training], known, penalties)
        predicted, y = ridge_at_each(penalties, features, outcome, covariates, training)
        predicted = predicted[:, penalties == penalty].ravel()
        if self.binary:
            rate, departures = outcome[training].mean(), predicted - y[training].mean()
            predicted, y = (
                special.expit(special.logit(rate) + departures / rate / (1 - rate)),
                outcome,
            )
        used = np.ones(features.shape[1], bool)
        return Fit(used, ~used, predicted[None], y)


def over_repeats(score, outcome, shuffles, repeats, null_repeats="all"):
    """The real outcome's mean of `score(outcome, folds)`, and each shuffled one's."""
    for_null = repeats if null_repeats == "all" else repeats[:null_repeats]
    real = np.mean([score(outcome, fold_of) for fold_of in repeats], axis=0)
    return real, [np.mean([score(y, fold_of) for fold_of in for_null], axis=0) for y in shuffles]


def familywise_p(scores):
    """From (real data and shuffles, row): the lowest p wins, and of equal ones the highest z."""
    varies, z = np.ptp(scores, axis=0) > 0, np.zeros_like(scores)
    z[:, varies] = stats.zscore(scores[:, varies])
    p = np.mean(scores[:, None] >= scores - 1e-9, axis=0)
    pairs = [list(zip(*own, strict=True)) for own in zip(p, -z.round(7), strict=True)]
    return [np.mean([min(shuffle) <= real for shuffle in pairs]) for real in pairs[0]]


class Repeat:
    def __init__(self, fits, tests, binary):
        self.fits, self.tests, self.binary = fits, tests, binary
        pairs = list(zip(fits, tests, strict=True))
        self.predicted = sum(fit.predicted * test for fit, test in pairs)
        self.observed = sum(fit.observed * test for fit, test in pairs)
        self.base_rate = sum(fit.observed[~test].mean() * test for fit, test in pairs)
        counts = np.array([[fit.positive.sum(), fit.negative.sum()] for fit in fits])
        self.edges = np.column_stack([counts, counts.sum(axis=1)])[:, -len(self.predicted) :]

    def average(self, measure, fewest=10, among=True):
        tests = [test & among for test in self.tests]
        small = [test for test in tests if test.sum() < fewest]
        parts = [(test, 1) for test in tests if test.sum() >= fewest]
        if small and max(test.sum() for test in tests) <= fewest:
            parts = []
        elif (rest := np.any(small, axis=0)).sum() >= fewest:
            parts.append((rest, rest.sum() / np.mean([test.sum() for test, _ in parts])))
        parts = [part for part in parts if not self.binary or np.ptp(self.observed[part[0]]) > 0]
        tests, weights = zip(*parts or [(np.any(tests, axis=0), 1)], strict=True)
        scores = [[measure(row, test) for test in tests] for row in self.predicted]
        return np.average(scores, axis=1, weights=weights)

    def score(self):
        def auc(row, test):
            log_odds = special.logit(row[test]) - special.logit(self.base_rate[test])
            return roc_auc_score(self.observed[test], log_odds.round(11))

        if self.binary:
            score = self.average(auc)
        else:
            score = self.average(lambda row, t: spearman(row[t], self.observed[t]))
        return np.where(self.edges.any(axis=0), score, 0.5 if self.binary else 0)

    def accuracy(self):
        def measure(row, test):
            observed = self.observed[test]
            if self.binary:
                return balanced_accuracy_score(observed, (row > self.base_rate + 1e-9)[test])
            return r2_score(observed, row[test]) if np.ptp(observed) > 0 else 0.0

        return self.average(measure)

    def control(self, covariates):
        score = self.average(
            lambda row, t: partial_spearman(row[t], self.observed[t], covariates[t]),
            fewest=10 + covariates.shape[1],
            among=np.isfinite(covariates).all(axis=1),
        )
        return np.where(self.edges.any(axis=0), score, 0)
