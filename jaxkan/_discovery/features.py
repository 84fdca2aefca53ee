"""The pieces that an edit can add to a tree, with their values on the rows."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._expressions import length
from jaxkan._expressions.tree import (
    COS,
    EXP,
    LOG,
    ONE,
    SIN,
    Base,
    Call,
    Factor,
    Number,
    Term,
    alone,
    free,
    total,
)
from jaxkan._expressions.values import evaluate
from jaxkan._model.functions import FUNCTIONS, Function

Product = tuple[Factor, ...]

# Frequencies per standard deviation of the argument. A step of 0.5 starts every fit within its basin.
FASTEST = 8.5
_FREQUENCIES = np.arange(0.5, FASTEST + 0.5, 0.5)
# The most products and the most arguments of functions in a dictionary. Simpler ones come first.
_PRODUCTS, _ARGUMENTS = 2500, 160


class Shape(NamedTuple):
    """`function(scale * u + shift) ** power` of a product u. Without a function, the bracket itself."""

    function: Function | None
    scale: float
    shift: float
    power: float = 1.0


class Feature(NamedTuple):
    """A product, or a shape of it."""

    product: Product
    shape: Shape | None = None

    def factors(self) -> Product:
        if self.shape is None:
            return self.product
        function, scale, shift, power = self.shape
        inner = total(Term(free(scale), self.product), *([Term(free(shift))] if shift else []))
        return (Factor(Call(function, inner) if function else inner, Number(power)),)


def single(values: np.ndarray) -> np.ndarray:
    """Values of size about 1 in float32, with tiny ones as 0: products that underflow are very slow."""
    result = values.astype(np.float32)
    result[abs(result) < 1e-9] = 0
    return result


class Dictionary(NamedTuple):
    """Features with their values (features, n), each of mean square 1, and what they cost to write."""

    features: list[Feature]
    values: np.ndarray
    squares: np.ndarray
    sizes: np.ndarray  # what the values were divided by
    lengths: np.ndarray
    kinds: np.ndarray  # 0 for products, and one number for each kind of shape

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls, features: list[Feature], values: np.ndarray, lengths: np.ndarray, kinds: np.ndarray
    ) -> "Dictionary":
        sizes = np.sqrt(np.einsum("ij,ij->i", values, values) / values.shape[1])
        usable = np.flatnonzero(np.isfinite(sizes) & (sizes > 0))
        scaled = single(values[usable] / sizes[usable, None])
        return cls(
            [features[n] for n in usable], scaled, scaled**2, sizes[usable], lengths[usable], kinds[usable]
        )

    @np.errstate(all="ignore")
    def logarithms(self) -> "Dictionary":
        """Of the shapes that keep their sign, with the logarithms of their sizes as values."""
        steady = (self.values.min(1) > 0) | (self.values.max(1) < 0)
        kept = [
            n for n in np.flatnonzero(steady).tolist() if (s := self.features[n].shape) and s.power in (1, -1)
        ]
        features = [self.features[n] for n in kept]
        return Dictionary.of(features, np.log(abs(self.values[kept])), self.lengths[kept], self.kinds[kept])


def raised(product: Product, power: float) -> Product:
    return tuple(Factor(base, own.times(Number(float(power)))) for base, own in product)


def product_length(product: Product) -> float:
    return sum(map(length.factor_length, product))


def product_values(product: Product, x: np.ndarray) -> np.ndarray:
    return evaluate(total(Term(ONE, product)), x)


def _monomials(atoms: Sequence[Base], count: int, powers: Sequence[float]) -> Iterator[Product]:
    for bases in itertools.combinations(atoms, count):
        for chosen in itertools.product(powers, repeat=count):
            yield tuple(Factor(base, Number(float(p))) for base, p in zip(bases, chosen, strict=True))


def _pair_sums(atoms: Sequence[Base], power: float = 1.0) -> Iterator[Product]:
    for (a, b), sign in itertools.product(itertools.combinations(atoms, 2), (-1.0, 1.0)):
        yield (Factor(total(alone(a), alone(b, ONE, Number(sign))), Number(power)),)


def shapes(u: np.ndarray, library: Sequence[Function], every: bool) -> Iterator[tuple[Shape, np.ndarray]]:
    """Batches of shapes that suit the values u: one shape with arrays for its scale and shift, and values.

    Unless `every`, only the commonest: brackets, logarithms, exponentials and waves.
    """
    low, high, mean, spread = u.min(), u.max(), u.mean(), u.std()
    if not (math.isfinite(spread) and spread > 1e-12 * abs(mean)):
        return
    rms, inner = math.hypot(mean, spread), np.quantile(u, [0.2, 0.5, 0.8])
    # Brackets that are positive on every row, with their zero near either end of the range, or far off.
    gaps = (high - low) * np.array([0.02, 0.2, 1.0])
    edge = np.repeat([1.0, -1.0], 3), np.concatenate([gaps - low, gaps + high])
    origin = np.array([0.5, 1, 2, 4]) / rms, np.zeros(4)
    steep = np.repeat([1.0, 3.0], 3) / spread
    centred = steep, -steep * np.tile(inner, 2)
    batches: list[tuple[Function | None, float, tuple[np.ndarray, np.ndarray]]] = [(None, -1.0, edge)]
    if every:
        batches += [(None, 0.5, edge), (None, -2.0, edge)]
    for function in library:
        if function is LOG:
            batches.append((LOG, 1.0, edge))
        elif function is EXP:
            rates = np.array([-20, -3, -1.2, -0.4, 0.4, 1.2]) / spread
            batches.append((EXP, 1.0, (rates, -rates * np.where(rates < 0, low, mean))))
        elif function in (SIN, COS):
            # Angles are mostly in radians or in turns, so those frequencies are tried as they are.
            plain = [a for a in (0.5, 1, 2, math.pi, 2 * math.pi) if 0.1 < a * spread < 30]
            rates = np.concatenate([plain, _FREQUENCIES / spread])
            batches.append((function, 1.0, (rates, 0 * rates)))
        elif every:
            within = np.array([0.6, 0.95]) / max(-low, high), np.zeros(2)
            options = origin, (-origin[0], origin[1]), centred, within, edge
            batches.append(
                (
                    function,
                    1.0,
                    (np.concatenate([o[0] for o in options]), np.concatenate([o[1] for o in options])),
                )
            )
    for kind, power, (scale, shift) in batches:
        values = scale[:, None] * u + shift[:, None]
        if kind in (SIN, COS):
            # Reduced first, a phase keeps its digits in float32, whose sine is many times faster.
            values = (values - 2 * math.pi * np.rint(values / (2 * math.pi))).astype(np.float32)
        values = kind.formula(np, values) if kind else values**power
        yield Shape(kind, scale, shift, power), values  # type: ignore[arg-type]


@np.errstate(all="ignore")
def build(
    products: Iterable[Product],
    arguments: Iterable[tuple[Product, bool]],
    x: np.ndarray,
    library: Sequence[Function],
) -> Dictionary:
    """Of the products themselves, and of the shapes of each argument; of all shapes where its flag is set."""
    features = [Feature(product) for product in products]
    blocks = [np.array([product_values(f.product, x) for f in features]).reshape(-1, x.shape[1])]
    lengths, kinds = [product_length(f.product) for f in features], [0] * len(features)
    for product, every in arguments:
        price = product_length(product) + length.FREE / 2
        for (function, scales, shifts, power), values in shapes(product_values(product, x), library, every):
            pairs = zip(np.asarray(scales).tolist(), np.asarray(shifts).tolist(), strict=True)
            features += [Feature(product, Shape(function, a, b, power)) for a, b in pairs]
            blocks.append(values)
            lengths += [price + (function.complexity if function else 2)] * len(values)
            kinds += [1 if function in (None, LOG) else 2 if function in (SIN, COS) else 3] * len(values)
    return Dictionary.of(features, np.concatenate(blocks), np.array(lengths), np.array(kinds))


def plain_calls(atoms: Sequence[Base], x: np.ndarray, library: Sequence[Function]) -> list[Factor]:
    """Each function of each atom as it is, where that is defined and neither flat, straight nor wild."""
    found = []
    for atom, function in itertools.product(atoms, library):
        call, u = Call(function, total(alone(atom))), evaluate(atom, x)
        values = evaluate(call, x)
        rare = function.complexity >= 4 and FUNCTIONS.get(function.name) is function
        if (
            not rare
            and np.isfinite(values).all()
            and np.ptp(u) < 30
            and values.std() > 0.05 * abs(values.mean())
        ):
            found += [Factor(call)] * bool(abs(np.corrcoef(u, values)[0, 1]) < 0.999)
    return found


def standard(atoms: Sequence[Base], x: np.ndarray, library: Sequence[Function]) -> Dictionary:
    """What any formula in these atoms may need: short monomials, and functions of the shortest of them."""
    calls = plain_calls(atoms, x, library)
    products = itertools.chain(
        [()],
        ((Factor(call.base, Number(power)),) for call in calls for power in (1.0, 2.0, 3.0, -1.0)),
        _monomials(atoms, 1, (1, -1, 2, -2, 3, 4, 5, 6, 0.5, -0.5)),
        _monomials(atoms, 2, (1, -1, 2, -2)),
        _pair_sums(atoms, 2),
        ((call, *monomial) for call in calls for monomial in _monomials(atoms, 1, (1, -1))),
        _monomials(atoms, 3, (1, -1)),
        _monomials(atoms, 4, (1, -1)),
    )
    others = itertools.chain(
        _monomials(atoms, 1, (-1, 2)),
        _pair_sums(atoms),
        (p for p in _monomials(atoms, 2, (1, -1)) if max(f.power.value for f in p) > 0),
        (p for p in _monomials(atoms, 3, (1, -1)) if max(f.power.value for f in p) > 0),
        _monomials(atoms, 1, (0.5, 3)),
        ((call,) for call in calls),
    )
    arguments = [(p, True) for p in _monomials(atoms, 1, (1,))]
    if len(atoms) <= 4:
        arguments += [((call,), True) for call in calls] + [(p, True) for p in _monomials(atoms, 1, (2, 3))]
    for atom in atoms[:4]:
        # Peaks need the square of the distance from their centre.
        for centre in np.quantile(evaluate(atom, x), [0.15, 0.3, 0.5, 0.7, 0.85]).tolist():
            arguments.append(((Factor(total(alone(atom), Term(free(-centre))), Number(2.0)),), False))
    arguments += [(p, len(atoms) < 3) for p in itertools.islice(others, _ARGUMENTS)]
    return build(itertools.islice(products, _PRODUCTS), arguments, x, library)
