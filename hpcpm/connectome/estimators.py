"""CPM as scikit-learn estimators: the final model of ``cpm``, in this process."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from hpcpm.connectome.cpm import DEFAULT_THRESHOLD, cpm
from hpcpm.connectome.edge_source import slab_width
from hpcpm.connectome.plan import problem_type
from hpcpm.connectome.prediction.edges import Edges, Memo
from hpcpm.connectome.prediction.final_model import fit_final_models
from hpcpm.connectome.prediction.kernels import scale_of
from hpcpm.connectome.prediction.variant import Variant
from hpcpm.connectome.screening.scratch import Scratch
from hpcpm.connectome.screening.slabs import make_slab
from hpcpm.errors import InputError, suggest
from hpcpm.stats.covariates import Covariates

# A correlation takes three.
_FEWEST_SUBJECTS = 3
_DOCSTRING = """{summary}

Rows of ``X`` are subjects, and its columns edges in any order. ``fit`` gives the model that
``cpm`` fits in each fold, and needs no cluster. For a p-value, ``cpm`` is far quicker than
``permutation_test_score``.

Parameters
----------
threshold
    Keep the edges with a two-sided p below this.
sparsity
    Instead of a threshold, keep this share of the edges at each end.
correlation
    "spearman" or "pearson": how an edge is correlated with the outcome.
model
    What is fitted, as in cpm: {models}.
network
    "positive", "negative" or "combined". By default, the whole model.

Attributes
----------
coef_ : (edge,)
    Each edge's weight, and 0 if it isn't used. Kernel ridge's are on each subject's z-scores.
intercept_ : float
    What is added to the weighted sum.
haufe_ : (edge,)
    The covariance of each edge of the whole model with its fitted values.

Examples
--------
>>> from sklearn.model_selection import cross_val_score
>>> data = hpcpm.simulate_connectomes(100, 30, effect=0.4)
>>> edges, y = data["connectivity"].values, data["score"].values{to_classes}
>>> scores = cross_val_score(hpcpm.{name}(threshold=0.01), edges, y)
"""


class _Estimator(BaseEstimator):
    def __init__(
        self,
        threshold: float = DEFAULT_THRESHOLD,
        *,
        sparsity: float | None = None,
        correlation: str = "spearman",
        model: str = "linear",
        network: str | None = None,
    ) -> None:
        self.threshold, self.sparsity, self.correlation = threshold, sparsity, correlation
        self.model, self.network = model, network

    def _variant(self, is_binary: bool) -> Variant:
        """The parameters are checked as those of ``cpm`` are."""
        given = {name: value for name, value in self.get_params().items() if name != "network"}
        for name in ("threshold", "sparsity", "model"):
            if np.ndim(given[name]):
                raise InputError(f"`{name}` takes one value. GridSearchCV can try several.")
        given |= {"data": "X", "outcomes": "y", "binary": ["y"] * is_binary}
        options = vars(cpm)["call"].parse(given)
        shared = ("correlation", "tune", "inner_folds", "seed", "pooling")
        return Variant(
            model=self.model,
            thresholds=tuple(options.threshold),
            sparsities=tuple(options.sparsity or ()),
            is_binary=is_binary,
            **{name: getattr(options, name) for name in shared},
        )

    def _fit(self, edges: np.ndarray, outcome: np.ndarray, is_binary: bool) -> Self:
        variant, (subjects, count) = self._variant(is_binary), edges.shape
        learner, networks = variant.learner, list(variant.learner.networks)
        if (network := self.network or networks[-1]) not in networks:
            raise InputError(f"{self.model!r} has no network {network!r}. {suggest('', networks)}")
        if subjects > learner.most_subjects:
            raise InputError(f"{self.model!r} takes at most {learner.most_subjects:,} subjects.")
        width, ranked = slab_width(subjects, count), variant.ranked and learner.selects
        slabs = [
            make_slab(own, np.ascontiguousarray(edges.T[own]), ranked)
            for own in np.split(np.arange(count), range(width, count, width))
        ]
        problem = problem_type(learner)(
            [Edges(slabs, np.ones(count, bool), False, Scratch(), Memo())],
            np.array([outcome], float),
            Covariates(np.empty((0, subjects))),
            np.arange(subjects),
            variant,
        )
        fitted, place = fit_final_models(problem, np.empty(0), 0), networks.index(network)
        self.intercept_ = fitted["intercept"][0, 0, 0, place]
        self.coef_, self.haufe_ = np.zeros((2, count))
        self.coef_[used := fitted["place"][:, -1]] = fitted["weight"][:, place]
        self.haufe_[used] = fitted["haufe"]
        self._is_standardised = not learner.selects
        return self

    def _checked(self, *arrays: ArrayLike, **keywords: Any) -> Any:
        # As in a store, so that the two agree to the last edge.
        return validate_data(self, *arrays, dtype=np.float32, **keywords)

    def _weighted_sum(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        edges = self._checked(X, reset=False).astype(float)
        weighted = edges @ self.coef_
        if self._is_standardised:
            weighted *= scale_of(edges.sum(axis=1), np.sum(edges**2, axis=1), edges.shape[1])
        return self.intercept_ + weighted


class CPMRegressor(RegressorMixin, _Estimator):
    __doc__ = _DOCSTRING.format(
        summary="Connectome-based predictive modelling as a scikit-learn regressor.",
        models='"linear", "two_slopes", "ridge" or "kernel_ridge"',
        name="CPMRegressor",
        to_classes="",
    )

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select edges and fit the model, in these subjects."""
        edges, outcome = self._checked(X, y, y_numeric=True, ensure_min_samples=_FEWEST_SUBJECTS)
        return self._fit(edges, outcome, is_binary=False)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Each subject's predicted outcome."""
        return self._weighted_sum(X)


class CPMClassifier(ClassifierMixin, _Estimator):
    __doc__ = _DOCSTRING.format(
        summary="Connectome-based predictive modelling as a scikit-learn binary classifier.",
        models='"linear", "two_slopes" or "kernel_ridge"',
        name="CPMClassifier",
        to_classes=" > data['score'].values.mean()",
    )

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select edges and fit the model, in these subjects."""
        edges, labels = self._checked(X, y, ensure_min_samples=_FEWEST_SUBJECTS)
        check_classification_targets(labels)
        if type_of_target(labels) != "binary":
            raise InputError("Only binary classification is supported, and y has more classes.")
        self.classes_, is_case = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y has only one class, and it takes two.")
        return self._fit(edges, is_case, is_binary=True)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Each subject's log odds of the second class."""
        return self._weighted_sum(X)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Each subject's chance of each class."""
        return special.expit(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Each subject's likelier class."""
        is_case = self.decision_function(X) > 0
        return self.classes_[is_case.astype(int)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
