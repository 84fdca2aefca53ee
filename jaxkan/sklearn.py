"""scikit-learn estimators: `KANRegressor` and `KANClassifier`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from jaxkan import _checks
from jaxkan._fit.fit import fit
from jaxkan._inference import activations, fits_host, predict
from jaxkan._interop.files import load, save
from jaxkan._model.modules import KAN, Width, to_network
from jaxkan._problems.losses import find_loss
from jaxkan._problems.losses.logistic import log_softmax

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'jaxkan.sklearn needs scikit-learn: install the "sklearn" extra, or run pip install scikit-learn.'
    ) from error

__all__ = ["KANClassifier", "KANRegressor"]

_FEWEST_TO_COMPARE, _MOST_TO_COMPARE = 50, 16_000
# Data whose range float32 cuts into fewer steps, as with timestamps, gets a float64 model.
_LEAST_RESOLUTION = 2000


def _outputs(model: KAN, x: np.ndarray) -> np.ndarray:
    # A search over many small fits would otherwise spend its time compiling.
    network = to_network(model)
    if fits_host(network, len(x)):
        return activations(network, x)[0]
    with jax.enable_x64(network.dtype == np.float64):
        return predict(model, x).astype(np.float64)


def _canonical(x: np.ndarray, y: np.ndarray, weight: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """The rows in an order of their own, with small whole weights as repeats, as scikit-learn has it."""
    index = np.arange(len(x))
    if weight is not None:
        weight = _checks.weights(weight, len(x))
        if (weight % 1 == 0).all() and weight.sum() <= 10 * len(x):
            index, weight = np.repeat(index, weight.astype(int)), None
        else:
            index = index[weight > 0]
    mixed = (x[index] * np.random.default_rng(0).random(x.shape[1])).sum(1)
    index = index[np.lexsort((y[index].reshape(len(index), -1).sum(1), mixed))]
    return x[index], y[index], None if weight is None else weight[index]


class _Estimator(BaseEstimator):
    def __init__(
        self,
        hidden: Sequence[Width] | str = "auto",
        *,
        grid: int = 5,
        degree: int = 3,
        grids: Sequence[int] | None = None,
        optimizer: Any = "auto",
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        sparsity: float = 0.0,
        smoothness: float | None = None,
        restarts: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.hidden, self.grid, self.degree, self.grids = hidden, grid, degree, grids
        self.optimizer, self.epochs, self.batch_size = optimizer, epochs, batch_size
        self.learning_rate, self.sparsity, self.smoothness = learning_rate, sparsity, smoothness
        self.restarts, self.random_state = restarts, random_state

    def _fit(self, x: np.ndarray, y: np.ndarray, sample_weight: Any, loss: str, outputs: int) -> Self:
        x, y, weight = _canonical(x, y, sample_weight)
        seed = int(check_random_state(self.random_state).randint(2**31))
        own = "hidden", "grid", "degree", "random_state"
        options = {name: value for name, value in self.get_params(deep=False).items() if name not in own}

        options |= {"loss": loss, "seed": seed, "progress": False}
        wide = bool(min(_checks.resolution(data, np.float32).min() for data in (x, y)) < _LEAST_RESOLUTION)

        def train(hidden: Sequence[Any], rows: Any) -> Any:
            widths, dtype = [x.shape[1], *hidden, outputs], np.float64 if wide else np.float32
            some = None if weight is None else weight[rows]
            with jax.enable_x64(wide):
                model = KAN(widths, self.grid, self.degree, rngs=nnx.Rngs(seed), param_dtype=dtype)
                return fit(model, x[rows], y[rows], sample_weight=some, **options)

        hidden: Sequence[Any] = () if isinstance(self.hidden, str) else self.hidden
        if not isinstance(self.hidden, tuple | list | np.ndarray) and self.hidden != "auto":
            raise ValueError(
                f"hidden must be 'auto' or the hidden widths, as in (8,), but is {self.hidden!r}."
            )
        if isinstance(self.hidden, str) and len(x) >= _FEWEST_TO_COMPARE and x.shape[1] > 1:
            order = np.random.default_rng(seed).permutation(len(x))[:_MOST_TO_COMPARE]
            test, rest = np.split(order, [len(order) // 4])
            deep = (min(max(4, len(x) // 200, 2 * outputs), 2 * x.shape[1] + outputs, max(32, outputs)),)
            targets = y[test].reshape(len(test), -1)
            flat, layered = (
                find_loss(loss).per_row(_outputs(train(h, rest).model, x[test]), targets) for h in ((), deep)
            )
            gain = (flat - layered) * (1 if weight is None else weight[test])
            hidden = deep if gain.mean() > 1.5 * gain.std() / np.sqrt(len(gain)) else ()
        result = train(list(hidden), slice(None))
        self.model_, self.history_ = result.model, result.history
        return self

    def _raw(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        return _outputs(self.model_, validate_data(self, x, reset=False, dtype=np.float64))

    def __getstate__(self) -> dict[str, Any]:
        # As a model file, which later releases promise to open.
        state = dict(super().__getstate__())
        if "model_" in state:
            with tempfile.TemporaryDirectory() as folder:
                save(state["model_"], path := Path(folder, "model"))
                state["model_"] = path.read_bytes()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            with tempfile.TemporaryDirectory() as folder, jax.enable_x64():
                (path := Path(folder, "model")).write_bytes(state["model_"])
                self.model_ = load(path)


class KANRegressor(RegressorMixin, _Estimator):
    """Regression by a KAN, on one output or several. The data need no scaling.

    Args:
        hidden: The hidden widths; () gives an additive model. "auto" takes one hidden layer if
            that beats the additive model clearly on a held-out quarter of the rows.
        grid, degree: As in `jaxkan.KAN`.
        grids, optimizer, epochs, batch_size, learning_rate, sparsity, smoothness, restarts: As in
            `jaxkan.fit`.
        random_state: A seed, a `numpy.random.RandomState`, or None for a new one each time.

    Attributes:
        model_: The fitted `jaxkan.KAN`, for `plot`, `prune` and `to_formula`. It is float32, unless
            a column's offset needs float64; those verbs then need JAX's x64 mode.
        history_: The history of its training.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        x, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        self._one_target = y.ndim == 1
        return self._fit(x, y.astype(np.float64), sample_weight, "mse", 1 if y.ndim == 1 else y.shape[1])

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._raw(X)
        return outputs[:, 0] if self._one_target else outputs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class KANClassifier(ClassifierMixin, _Estimator):
    """Classification by a KAN, with the arguments and attributes of `KANRegressor`, and `classes_`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        x, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) < 2:
            raise ValueError(f"y holds one class, {self.classes_[0]!r}, but a classifier needs two or more.")
        return self._fit(x, labels, sample_weight, *(("binary", 1) if count == 2 else ("multiclass", count)))

    def decision_function(self, X: Any) -> np.ndarray:
        """Logits: (n,) for the second of two classes, else (n, classes)."""
        logits = self._raw(X)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_log_proba(self, X: Any) -> np.ndarray:
        logits = self._raw(X)
        return log_softmax(np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits)

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]
