"""The confidence region: where the true expectations lie, all at once, with the stated confidence.

It is the intersection of three kinds of bound, each fixed before the counts are seen and each with a share of
the error rate. The shares add up to 1, so the verdict and every figure that is read off it hold jointly.

- A box, with an interval on each estimate.
- An ellipsoid around the independent estimates, for witnesses of many terms.
- Cuts: one-sided bounds along the witnesses of the target, or of the four Bell states.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import special

from witness.lab._counts import Widths, binomial
from witness.lab._measurements import Measurements
from witness.lab._redundancy import Findings
from witness.quantum._measures import aligned_correlations, correlations, nearest_maximal, projector

TOLERANCE = 1e-6  # On each value; it covers states computed in float32.

# With these shares a target costs about 1.05 times the shots of a lone test, and no target about 1.5 times.
_BELL_SHARES = (0.125,) * 4
_TARGET_SHARES = (0.85, 0.03)  # For the lower and the upper bound on the fidelity.
# Hoeffding's comparison with the binomial holds in the tails only.
_LARGEST_TAIL = 0.25
# The fractions of the ellipsoid's radius at which intervals are computed.
_RADII = np.array([1 / 16, 1 / 4, 1 / 2, 3 / 4, 1])
_ALIGNED = aligned_correlations().reshape(6, 4, 3, 3)


class Region(NamedTuple):
    """The expectations v (m,) with normals @ v <= offsets + widths + radii @ u, for some |u| <= 1.

    The first 2m faces are the box, from above and then from below. The ellipsoid's follow, likewise.
    """

    normals: np.ndarray
    offsets: np.ndarray
    widths: np.ndarray
    radii: np.ndarray

    @property
    def limits(self) -> np.ndarray:
        return self.offsets + self.widths

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """(m,) the least and the greatest value of each expectation."""
        size = self.normals.shape[1]
        return -self.limits[size : 2 * size], self.limits[:size]

    def scaled(self, factor: float) -> "Region":
        return self._replace(widths=factor * self.widths, radii=factor * self.radii)

    def padded(self, error: float) -> "Region":
        """The region if every value may also be wrong by `error`."""
        return self._replace(widths=self.widths + error * np.abs(self.normals).sum(1))

    def joined(self, other: "Region") -> "Region":
        """A region that holds both. They must have the same normals and offsets."""
        widths, radii = np.maximum(self.widths, other.widths), np.maximum(self.radii, other.radii)
        return self._replace(widths=widths, radii=radii)

    def most(self, weights: np.ndarray, faces: np.ndarray) -> float:
        """An upper bound on weights @ v. It adds up the faces with any multipliers, and boxes in the rest."""
        faces = np.maximum(faces, 0)
        rest, (low, high) = weights - faces @ self.normals, self.box
        boxed = np.maximum(rest * low, rest * high).sum()
        return float(faces @ self.limits + np.linalg.norm(faces @ self.radii) + boxed)


class _Lines(NamedTuple):
    """(m,) lines shared + core + slope z that lie above each interval's width at z standard errors.

    Each estimate is a quantile of a standard normal z_j, and the truth lies within its exact interval at
    |z_j|. For independent estimates sum z_j^2 is chi-square, which gives an ellipsoid (Scheffe's method).
    The core is the continuity correction, and `shared` is what calibrations add.
    """

    shared: np.ndarray
    core: Widths
    slope: Widths

    @classmethod
    def of(cls, data: Measurements, flicker: float, radius: float, calibration: float) -> "_Lines":
        """The lines up to z = `radius`, with calibrations taken to `calibration` standard errors."""
        core = data.widths(0.5, flicker)
        steps = radius * _RADII
        start, *rims = (np.array(data.widths(special.ndtr(-z), flicker, calibration)) for z in (0, *steps))
        slopes = (np.array(rims) - start) / steps[:, None, None]
        return cls(np.max(start - core, 0), core, Widths(*slopes.max(0)))


class Cut(NamedTuple):
    """An upper bound on normal @ v. If `pooled`, that is a multiple of a mean over all its shots."""

    normal: np.ndarray
    share: float
    pooled: bool

    def width(self, data: Measurements, level: float, flicker: float, lines: _Lines) -> float:
        """How far normal @ v can exceed its estimate.

        A sum of independent shots has lighter tails than the binomial of the same mean (Hoeffding, 1956), so
        Clopper and Pearson's bound holds for a pooled mean. Other sums are taken as normal, with a continuity
        correction, and with the standard error of each term's wider side.
        """
        tail, sizes = min(self.share * level, _LARGEST_TAIL), np.abs(self.normal)
        z = -special.ndtri(tail)
        if self.pooled and not flicker:
            mean = self.normal @ np.clip(data.estimates, -1, 1) / sizes.sum()
            counted = sizes.sum() * binomial(mean, data.shots[sizes > 0].sum(), tail).up
            noise = max(counted, z * np.linalg.norm(sizes * data.errors))
        else:
            core, slope = (np.linalg.norm(sizes * np.maximum(*sides)) for sides in (lines.core, lines.slope))
            noise = core + z * slope
        return float(noise + sizes @ lines.shared)


class Tests(NamedTuple):
    """The bounds that make up a region, and the shares of the error rate that the box and ellipsoid get."""

    cuts: tuple[Cut, ...]
    ellipsoid: float
    box: float

    @classmethod
    def of(cls, data: Measurements, target: np.ndarray | None) -> "Tests":
        """The choice rests on the settings, their shots and the target, and never on the outcomes."""
        if data.exact or len(data.independent) < 2:
            return cls((), 0, 1)
        shares: tuple[float, ...] = _BELL_SHARES
        if target is None:
            witnesses = [-_weights(data, one) for one in _bell_correlations(data)]
        else:
            # A pure state's best witness is that of its nearest maximally entangled state.
            weights = _weights(data, correlations(projector(nearest_maximal(projector(target)))))
            witnesses, shares = [-weights, weights], _TARGET_SHARES
        cuts = tuple(
            _cut(data, one, share) for one, share in zip(witnesses, shares, strict=True) if one.any()
        )
        rest = (1 - sum(cut.share for cut in cuts)) / 2
        return cls(cuts, rest, rest)

    def tail(self, data: Measurements, level: float) -> float:
        """The probability with which one side of the box may fail."""
        return self.box * level / (2 * len(data.estimates))


@dataclasses.dataclass(frozen=True, eq=False)
class Cover:
    """The region at any error rate, with what is allowed for faults.

    Attributes:
        data: The measurements.
        tests: The bounds and their shares.
        found: The result of the tests for faults.
        flicker: The source's relative variation from count to count.
        scale: The factor on the statistical widths.
        error: A further error in every value.
        reserve: A flicker that the region covers too, though not on top of `scale` and `error`.
    """

    data: Measurements
    tests: Tests
    found: Findings
    flicker: float
    scale: float = 1.0
    error: float = 0.0
    reserve: float = 0.0

    def at(self, level: float) -> Region:
        """The region that misses the truth with probability `level` at most."""
        return self.widen(self._statistical(level, self.flicker, self.flicker), level)

    def widen(self, statistical: Region, level: float) -> Region:
        """Add the allowances for faults to the region of the statistics alone."""
        region = statistical.scaled(self.scale).padded(self.error)
        if not self.reserve:
            return region
        # A witness on projectors has at least four terms, whose widths a box adds linearly and whose
        # flicker adds in quadrature. So half of it in each side of the box covers the whole.
        boxed = self.reserve / (1 if self.data.normalised else 2)
        return region.joined(self._statistical(level, self.reserve, boxed))

    def _statistical(self, level: float, flicker: float, boxed: float) -> Region:
        data, tests = self.data, self.tests
        tail, identity = tests.tail(data, level), np.eye(len(data.estimates))
        box = data.widths(tail, boxed)
        normals, widths = [identity, -identity], [box.up, box.down]
        radii = np.zeros((2 * len(identity), 0))
        if tests.ellipsoid:
            chosen, z = data.independent, -special.ndtri(tail)
            radius = np.sqrt(special.chdtri(len(chosen), tests.ellipsoid * level))
            lines = _Lines.of(data, flicker, radius, z)
            normals += [identity[chosen], -identity[chosen], *(cut.normal[None] for cut in tests.cuts)]
            widths += [(side + lines.shared)[chosen] for side in (lines.core.up, lines.core.down)]
            axes = [radius * np.diag(side[chosen]) for side in (lines.slope.up, lines.slope.down)]
            # A cut has no slack for a flicker that nothing bounds, so it allows for the most that is likely.
            if self.found.scatter < flicker < self.found.reserve:
                flicker, lines = self.found.reserve, _Lines.of(data, self.found.reserve, radius, z)
            widths += [np.array([cut.width(data, level, flicker, lines) for cut in tests.cuts])]
            radii = np.pad(np.concatenate(axes), ((2 * len(identity), len(tests.cuts)), (0, 0)))
        faces, width = np.concatenate(normals), np.concatenate(widths)
        if not data.exact:
            # A floor keeps the programs well scaled when some values are far more precise than others.
            floor = max(1e-3 * min(np.max(box), 1), TOLERANCE)
            width = np.maximum(width, floor - radii.sum(1))
        offsets = np.maximum(faces * self.found.low, faces * self.found.high).sum(1)
        if tests.cuts and self.found.doubts is not None:  # Only the cuts are sharp enough for these to tell.
            cuts = slice(-len(tests.cuts), None)
            width[cuts] += np.max(self.found.doubts @ faces[cuts].T, 0) - offsets[cuts]
        return Region(faces, offsets, width, radii)


def _cut(data: Measurements, normal: np.ndarray, share: float) -> Cut:
    """Terms of equal weight, whose shots are equal to within counting noise, pool their shots."""
    used = normal != 0
    sizes, shots = np.abs(normal[used]), data.shots[used]
    # A target that was typed to three decimals leaves the weights that far apart.
    if shots.all() and np.ptp(sizes) < 0.01 and shots.var() <= 4 * shots.mean():
        return Cut(np.sign(normal) * data.shots / shots.mean(), share, True)
    return Cut(normal, share, False)


def _weights(data: Measurements, matrix: np.ndarray) -> np.ndarray:
    """(m,) the weights on independent estimates that come closest to the correlations (3, 3), at most 1."""
    # The witness is sum T_ij ij - II. Where the rate is unknown, the identity has to be measured too.
    wanted = np.concatenate([[-1], matrix.ravel(), np.zeros(6)])
    columns = slice(1, 10) if data.normalised else slice(None)
    weights = np.zeros(len(data.estimates))
    weights[data.independent] = wanted[columns] @ np.linalg.pinv(
        data.operators[data.independent, columns], rtol=1e-3
    )
    weights /= max(np.abs(weights).max(), 0.01)
    return np.where(np.abs(weights) > 0.003, weights, 0)


def _bell_correlations(data: Measurements) -> np.ndarray:
    """(4, 3, 3) the correlations of four Bell states, with the axes paired as the settings pair them best."""
    operators = data.operators[data.independent]
    measured = np.diag(np.linalg.pinv(operators, rtol=1e-3) @ operators)[1:10].reshape(3, 3)
    # A pairing replaces XX, YY, ZZ only if it has a whole further correlator, or most of one.
    scores = np.sum(np.abs(_ALIGNED[:, 0]) * measured, (1, 2)) + np.eye(6)[0] / 2
    return _ALIGNED[np.argmax(scores)]
