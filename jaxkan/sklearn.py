"""scikit-learn estimators: `KANRegressor` and `KANClassifier`."""

import inspect
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import optax
from flax import nnx
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._estimators.choice import Design, Trial, choose
from jaxkan._estimators.repeats import observations
from jaxkan._estimators.warps import find_warps, on_raw_columns, warped, with_jumps
from jaxkan._fit.fit import fit
from jaxkan._fit.minibatch import default_batch_size
from jaxkan._inference import activations, fits_host, predict
from jaxkan._interop.files import load, save
from jaxkan._model.modules import KAN, Width, to_network
from jaxkan._problems.losses import LossFunction, Rows, find_loss
from jaxkan._problems.losses.logistic import log_softmax

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

    from jaxkan._estimators.encoding import (
        Encoding,
        as_table,
        coded,
        find_levels,
        fit_encodings,
        without_outliers,
    )
except ImportError as error:
    raise ImportError(
        'jaxkan.sklearn needs scikit-learn: install the "sklearn" extra, or run pip install scikit-learn.'
    ) from error

__all__ = ["KANClassifier", "KANRegressor"]

# The model is float64 if float32 has fewer values than this within a column's range, as with timestamps.
# Rounding could then move a value by over 1/4000 of that range.
_LEAST_RESOLUTION = 2000
# It is also float64 for data near float32's largest number, 3e38, since the end knots lie beyond the data.
_LARGEST = 1e35
# When rows * parameters^2 exceeds this, a run of Levenberg-Marquardt takes longer than one of Adam.
_COSTLY = 1e9
_OPTIONS_OF_FIT = (
    "grids",
    "optimizer",
    "epochs",
    "batch_size",
    "learning_rate",
    "sparsity",
    "smoothness",
    "restarts",
)


def _needs_float64(data: np.ndarray) -> bool:
    return bool(_checks.resolution(data, np.float32).min() < _LEAST_RESOLUTION or abs(data).max() > _LARGEST)


def _outputs(model: KAN, x: np.ndarray) -> np.ndarray:
    """The model's outputs in float64. Small jobs run in NumPy, or a grid search would mostly compile."""
    network = to_network(model)
    if fits_host(network, len(x)):
        return activations(network, x).outputs
    with jax.enable_x64(network.dtype == np.float64):
        return predict(model, x).astype(np.float64)


def _log_probabilities(logits: np.ndarray) -> np.ndarray:
    """(rows, classes) from logits. A single logit is that of the second of two classes."""
    return log_softmax(np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits)


class _Estimator(BaseEstimator):
    def __init__(
        self,
        hidden: Sequence[Width] | str = "auto",
        *,
        grid: int = 5,
        degree: int = 3,
        loss: str | LossFunction = "auto",
        categorical_features: Iterable[str | int | bool] | None = None,
        grids: Sequence[int] | None = None,
        optimizer: str | optax.GradientTransformation = "auto",
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        sparsity: float = 0.0,
        smoothness: float | None = None,
        restarts: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.hidden, self.grid, self.degree, self.grids = hidden, grid, degree, grids
        self.optimizer, self.epochs, self.batch_size = optimizer, epochs, batch_size
        self.learning_rate, self.sparsity, self.smoothness = learning_rate, sparsity, smoothness
        self.restarts, self.random_state = restarts, random_state
        self.loss, self.categorical_features = loss, categorical_features

    def _read(self, X: ArrayLike, y: ArrayLike) -> np.ndarray:
        """Check the training table, record its columns and their levels, and return it as `coded` numbers."""
        table = as_table(X)
        validate_data(self, table, y, skip_check_array=True)
        self._levels = find_levels(table, self.categorical_features, self._names())
        x = coded(table, self._levels, self)
        check_consistent_length(x, y)
        return x

    def _names(self) -> list[str]:
        return list(getattr(self, "feature_names_in_", [f"x{n}" for n in range(self.n_features_in_)]))

    def _loss(self, names: Sequence[str]) -> str | LossFunction:
        """The loss to train with, if it is a function or one of `names`, whose first is the default."""
        if not callable(self.loss) and self.loss not in ("auto", *names):
            raise ValueError(
                f"loss must be one of auto, {', '.join(names)} or a function, but is {self.loss!r}."
            )
        return names[0] if self.loss == "auto" else self.loss

    def _fit(
        self, table: np.ndarray, y: np.ndarray, weight: np.ndarray, loss: str | LossFunction, outputs: int
    ) -> Self:
        """Encode the columns, choose a `Design` on held-out rows, and train it on all rows.

        `table` comes from `_read`. `y` is float64 for a regression, and integer class numbers otherwise.
        """
        automatic = isinstance(self.hidden, str) and self.hidden == "auto"
        if not (automatic or isinstance(self.hidden, tuple | list | np.ndarray)):
            raise ValueError(
                f"hidden must be 'auto' or the hidden widths, as in (8,), but is {self.hidden!r}."
            )
        seed, columns = int(check_random_state(self.random_state).randint(2**31)), y.reshape(len(y), -1)
        targets = np.eye(outputs)[y] if y.dtype.kind == "i" and outputs > 1 else columns
        clipped = targets if y.dtype.kind == "i" else without_outliers(targets, robust=loss == "huber")
        encodings, x = fit_encodings(table, clipped, weight, self._levels, self._names(), seed)
        # A column can become several model inputs. The first is the column itself, with its gaps filled.
        firsts = np.cumsum([0, *(len(encoding.names) for encoding in encodings)]).tolist()
        warps = {firsts[n]: warp for n, warp in find_warps(table).items() if n not in self._levels}
        options = {name: getattr(self, name) for name in _OPTIONS_OF_FIT}
        options |= {"loss": loss, "seed": seed, "progress": False}
        needs_float64 = _needs_float64(x) or _needs_float64(y)
        dtype = np.float64 if needs_float64 else np.float32

        criterion = find_loss(loss)
        # `fit` limits the pull of outlying targets only if it is given no batch size.
        may_batch = self.optimizer == "auto" and (loss != "mse" or (clipped == targets).all())

        def train(design: Design, rows: np.ndarray, **settings: Any) -> tuple[KAN, dict[str, np.ndarray]]:
            """Train a design on these rows.

            Return the model, rewritten to take unwarped columns, and its history.
            """
            own = with_jumps(warps if design.warped else {}, design.jumps, x)

            def part(index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
                return warped(x[index], own), y[index], weight[index] if np.ptp(weight) else None

            validation, settings = None, options | settings
            if design.stops_early:
                kept_back, rows = np.split(np.random.default_rng(seed).permutation(rows), [len(rows) // 6])
                validation = part(kept_back)
            widths = [x.shape[1], *design.hidden, outputs]
            model = KAN(widths, self.grid, self.degree, rngs=nnx.Rngs(seed), param_dtype=dtype)
            if design.noisy and may_batch and len(rows) * to_network(model).size ** 2 > _COSTLY:
                settings["batch_size"] = self.batch_size or default_batch_size(len(rows))
            inputs, values, shares = part(rows)
            result = fit(model, inputs, values, sample_weight=shares, validation=validation, **settings)
            return on_raw_columns(result.model, own) if own else result.model, result.history

        def trial(design: Design, rest: np.ndarray, test: np.ndarray) -> Trial:
            """Train a design on the rows `rest`, and score it on the rows `test`."""
            # On many rows, one start shows what a design is worth. The winner gets its restarts afterwards.
            model, _ = train(design, rest, restarts=1 if len(rest) > 1000 else self.restarts)
            rows, found = Rows(x, columns, weight).pick(rest), _outputs(model, x[test])
            unit = (traced := criterion.traced(rows, outputs)).scales(rows, outputs).unit
            losses = np.asarray(traced.per_row(found, columns[test], unit))
            if y.dtype.kind == "i":
                found = np.exp(_log_probabilities(found))[:, -outputs:]
            return Trial(losses, None if callable(loss) else targets[test] - found)

        with jax.enable_x64(needs_float64):
            hidden, values = (
                None if isinstance(self.hidden, str) else tuple(self.hidden),
                columns if criterion.regression else None,
            )
            design = choose(trial, hidden, bool(warps), x, values, weight, outputs, seed)
            self.model_, self.history_ = train(design, np.arange(len(x)))
        self._encodings = encodings
        names = [name for encoding in encodings for name in encoding.names]
        if hasattr(self, "feature_names_in_") or names != self._names():
            self.model_.feature_names = tuple(names)
        return self

    def model_inputs(self, X: ArrayLike) -> np.ndarray:
        """The table as `model_` takes it. A table of numbers with no gaps in training stays as it is."""
        check_is_fitted(self)
        table = as_table(X)
        validate_data(self, table, reset=False, skip_check_array=True)
        x = coded(table, self._levels, self)
        return np.hstack([encoding(values) for encoding, values in zip(self._encodings, x.T, strict=True)])

    def _raw(self, x: ArrayLike) -> np.ndarray:
        """The model's outputs on a user's table: values for a regressor, and logits for a classifier."""
        inputs = _checks.finite("X", self.model_inputs(x), np.float64)
        return _outputs(self.model_, inputs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # The pickle holds a model file and plain tuples, since later releases are bound to open those.
        state = dict(super().__getstate__())
        if "model_" in state:
            state["_encodings"] = [tuple(encoding) for encoding in self._encodings]
            with tempfile.TemporaryDirectory() as folder:
                save(state["model_"], path := Path(folder, "model"))
                state["model_"] = path.read_bytes()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 had fewer arguments, and took only numbers with no gaps.
        arguments = inspect.signature(type(self)).parameters.values()
        super().__setstate__({a.name: a.default for a in arguments if a.default is not a.empty} | state)
        if "model_" in state:
            stored = state.get("_encodings", [([name], np.nan) for name in self._names()])
            self._levels, self._encodings = state.get("_levels", {}), [Encoding(*entry) for entry in stored]
            with tempfile.TemporaryDirectory() as folder, jax.enable_x64():
                (path := Path(folder, "model")).write_bytes(state["model_"])
                self.model_ = load(path)


class KANRegressor(RegressorMixin, _Estimator):
    """Regression by a KAN, on one output or several. The data need no scaling, and may have gaps.

    Args:
        hidden: The hidden widths; () gives an additive model. "auto" takes one hidden layer if
            that beats the additive model clearly on a held-out quarter of the rows.
        grid, degree: As in `jaxkan.KAN`.
        loss: "mse", which "auto" means; "huber", for targets with outliers; or a function as in `jaxkan.fit`.
        categorical_features: Columns of numbers that are categories: names, numbers or a mask. Columns
            of text or of a category type need no mention.
        grids, optimizer, epochs, batch_size, learning_rate, sparsity, smoothness, restarts: As in
            `jaxkan.fit`.
        random_state: A seed, a `numpy.random.RandomState`, or None for a new one each time.

    Attributes:
        model_: The fitted `jaxkan.KAN`, for `plot`, `prune` and `to_formula`, on the rows that
            `model_inputs` gives. It is float32, unless a column's offset needs float64; those verbs then
            need JAX's x64 mode.
        history_: The history of its training.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        x, values = self._read(X, y), check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        self._one_target = values.ndim == 1
        return self._fit(
            *observations(x, values, sample_weight), self._loss(("mse", "huber")), values[0].size
        )

    def predict(self, X: ArrayLike) -> np.ndarray:
        outputs = self._raw(X)
        return outputs[:, 0] if self._one_target else outputs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class KANClassifier(ClassifierMixin, _Estimator):
    """Classification by a KAN, with the arguments and attributes of `KANRegressor`, and `classes_`.

    Args:
        loss: "log_loss", which "auto" means, or a function of the logits and the class numbers.
        class_weight: A dictionary from class to weight, or "balanced", which gives each class the
            same total. It multiplies `sample_weight`.
    """

    def __init__(
        self,
        hidden: Sequence[Width] | str = "auto",
        *,
        grid: int = 5,
        degree: int = 3,
        loss: str | LossFunction = "auto",
        class_weight: Mapping[Any, float] | str | None = None,
        categorical_features: Iterable[str | int | bool] | None = None,
        grids: Sequence[int] | None = None,
        optimizer: str | optax.GradientTransformation = "auto",
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        sparsity: float = 0.0,
        smoothness: float | None = None,
        restarts: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        # scikit-learn reads an estimator's arguments from its own signature, so they are listed again.
        given = locals()
        super().__init__(**{name: given[name] for name in _Estimator._get_param_names()})
        self.class_weight = class_weight

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        x = self._read(X, y)
        y = column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y"), warn=True)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise ValueError(f"y holds one class, {self.classes_[0]!r}, but a classifier needs two or more.")
        x, labels, weight = observations(x, labels, sample_weight)
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            weight = weight / np.bincount(labels, weight)[labels]
        else:
            factors = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
            weight = _checks.weights(weight * factors[labels], len(x))
        loss = self._loss(("log_loss",))
        loss = loss if callable(loss) else "binary" if count == 2 else "multiclass"
        kept = weight > 0
        return self._fit(x[kept], labels[kept], weight[kept], loss, 1 if count == 2 else count)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Logits: (n,) for the second of two classes, else (n, classes)."""
        logits = self._raw(X)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        return _log_probabilities(self._raw(X))

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]
