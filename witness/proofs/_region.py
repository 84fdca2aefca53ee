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
# A target that was typed to three decimals has weights that are off by up to this. Smaller ones count as 0.
NEGLIGIBLE_WEIGHT = 0.003
# The fractions of the ellipsoid's radius at which `_Envelope` evaluates the exact intervals.
_RADII = np.array([1 / 16, 1 / 4, 1 / 2, 3 / 4, 1])
_ALIGNED = aligned_correlations().reshape(6, 4, 3, 3)


class Region(NamedTuple):
    """The expectations v (m,) with normals @ v <= offsets + widths + radii @ u, for some |u| <= 1.

    Each row is a face. The first 2m are the box, from above and then from below. The ellipsoid's follow
    likewise, and then the cuts. `offsets` come from the estimates, and `widths` and `radii` from their noise.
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

    def upper_bound(self, weights: np.ndarray, faces: np.ndarray) -> float:
        """An upper bound on weights @ v within the region, by weak duality.

        For any multipliers y = `faces` >= 0, y @ normals @ v <= y @ limits + |y @ radii|. The box bounds what
        is left, (weights - y @ normals) @ v. So a poor y loosens the bound, and never breaks it.
        """
        faces = np.maximum(faces, 0)
        rest, (low, high) = weights - faces @ self.normals, self.box
        boxed = np.maximum(rest * low, rest * high).sum()
        return float(faces @ self.limits + np.linalg.norm(faces @ self.radii) + boxed)


class _Envelope(NamedTuple):
    """A linear bound on each exact interval: width(z) <= systematic + intercept + slope z.

    Here width(z) is that of the interval whose sides each fail with probability Phi(-z). Each estimate's
    error maps to a standard normal z_j, and the truth lies within width(|z_j|). For independent estimates,
    sum z_j^2 is chi-square. The lines turn that ball into an ellipsoid (Scheffe's method).

    Attributes:
        systematic: (m,) what calibration errors add. The estimates share them, so they add linearly.
        intercept: The width at z = 0, which is the continuity correction.
        slope: The steepest chord from z = 0, which is the standard error if there are many counts.
    """

    systematic: np.ndarray
    intercept: Widths
    slope: Widths

    @classmethod
    def of(cls, data: Measurements, flicker: float, radius: float, calibration: float) -> "_Envelope":
        """The lines up to z = `radius`, with calibrations taken to `calibration` standard errors."""
        intercept = data.widths(0.5, flicker)
        steps = radius * _RADII
        start, *outer = (np.array(data.widths(special.ndtr(-z), flicker, calibration)) for z in (0, *steps))
        slopes = (np.array(outer) - start) / steps[:, None, None]
        return cls(np.max(start - intercept, 0), intercept, Widths(*slopes.max(0)))


class Cut(NamedTuple):
    """A one-sided test along a fixed witness, which bounds normal @ v from above.

    Attributes:
        normal: (m,) the witness's weights on the estimates.
        share: Its share of the error rate.
        pooled: Whether normal @ v is a multiple of one mean over all its shots, and so has a binomial test.
    """

    normal: np.ndarray
    share: float
    pooled: bool

    def width(self, data: Measurements, level: float, flicker: float, envelope: _Envelope) -> float:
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
            intercept, slope = (
                np.linalg.norm(sizes * np.maximum(*sides)) for sides in (envelope.intercept, envelope.slope)
            )
            noise = intercept + z * slope
        return float(noise + sizes @ envelope.systematic)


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
class NestedRegions:
    """The confidence regions of one data set at every error rate, widened for its faults.

    Attributes:
        data: The measurements.
        tests: The bounds and their shares.
        found: The result of the tests for faults.
        flicker: The source's relative variation from count to count.
        scale: The factor on the statistical widths.
        error: A further error in every value.
        fallback_flicker: The region also holds the one for this flicker, without `scale` and `error`.
    """

    data: Measurements
    tests: Tests
    found: Findings
    flicker: float
    scale: float = 1.0
    error: float = 0.0
    fallback_flicker: float = 0.0

    def at(self, level: float) -> Region:
        """The region that misses the truth with probability `level` at most."""
        return self.widen(self._statistical(level, self.flicker, self.flicker), level)

    def widen(self, statistical: Region, level: float) -> Region:
        """Add the allowances for faults to the region of the statistics alone."""
        region = statistical.scaled(self.scale).padded(self.error)
        if not self.fallback_flicker:
            return region
        # A witness on projectors has at least four terms, whose widths a box adds linearly and whose
        # flicker adds in quadrature. So half of it in each side of the box covers the whole.
        boxed = self.fallback_flicker / (1 if self.data.normalised else 2)
        return region.joined(self._statistical(level, self.fallback_flicker, boxed))

    def _statistical(self, level: float, flicker: float, boxed: float) -> Region:
        """The region of the noise alone. The box allows for the flicker `boxed`, the rest for `flicker`."""
        data, tests = self.data, self.tests
        tail, identity = tests.tail(data, level), np.eye(len(data.estimates))
        box = data.widths(tail, boxed)
        normals, widths = [identity, -identity], [box.up, box.down]
        radii = np.zeros((2 * len(identity), 0))
        if tests.ellipsoid:
            chosen, z = data.independent, -special.ndtri(tail)
            radius = np.sqrt(special.chdtri(len(chosen), tests.ellipsoid * level))
            envelope = _Envelope.of(data, flicker, radius, z)
            normals += [identity[chosen], -identity[chosen], *(cut.normal[None] for cut in tests.cuts)]
            widths += [
                (side + envelope.systematic)[chosen]
                for side in (envelope.intercept.up, envelope.intercept.down)
            ]
            axes = [radius * np.diag(side[chosen]) for side in (envelope.slope.up, envelope.slope.down)]
            # Unlike the box, a cut is tight. Where the data cannot measure flicker, it takes the fallback.
            if self.found.scatter < flicker < self.found.fallback_flicker:
                flicker, envelope = (
                    self.found.fallback_flicker,
                    _Envelope.of(data, self.found.fallback_flicker, radius, z),
                )
            widths += [np.array([cut.width(data, level, flicker, envelope) for cut in tests.cuts])]
            radii = np.pad(np.concatenate(axes), ((2 * len(identity), len(tests.cuts)), (0, 0)))
        faces, width = np.concatenate(normals), np.concatenate(widths)
        if not data.exact:
            # A floor keeps the programs well scaled when some values are far more precise than others.
            floor = max(1e-3 * min(np.max(box), 1), TOLERANCE)
            width = np.maximum(width, floor - radii.sum(1))
        offsets = np.maximum(faces * self.found.low, faces * self.found.high).sum(1)
        if tests.cuts and self.found.undetected is not None:
            # Only the cuts are tight enough for an undetected imbalance of the detectors to matter.
            cuts = slice(-len(tests.cuts), None)
            width[cuts] += np.max(self.found.undetected @ faces[cuts].T, 0) - offsets[cuts]
        return Region(faces, offsets, width, radii)


def _cut(data: Measurements, normal: np.ndarray, share: float) -> Cut:
    """The cut along `normal`. It is pooled if its terms have equal weights and nearly equal shots.

    Poisson totals have a variance equal to their mean, so shots within twice that noise count as equal.
    """
    used = normal != 0
    sizes, shots = np.abs(normal[used]), data.shots[used]
    # A target that was typed to three decimals leaves the weights that far apart.
    if shots.all() and np.ptp(sizes) < 0.01 and shots.var() <= 4 * shots.mean():
        return Cut(np.sign(normal) * data.shots / shots.mean(), share, True)
    return Cut(normal, share, False)


def _weights(data: Measurements, matrix: np.ndarray) -> np.ndarray:
    """(m,) the least-squares weights on the independent estimates for the correlations (3, 3).

    The largest is scaled to 1. All are 0 if the settings measure none of those correlations.
    """
    # The witness is sum T_ij ij - II. Where the rate is unknown, the identity has to be measured too.
    wanted = np.concatenate([[-1], matrix.ravel(), np.zeros(6)])
    columns = slice(1, 10) if data.normalised else slice(None)
    weights = np.zeros(len(data.estimates))
    weights[data.independent] = wanted[columns] @ np.linalg.pinv(
        data.operators[data.independent, columns], rtol=1e-3
    )
    weights /= max(np.abs(weights).max(), 0.01)
    return np.where(np.abs(weights) > NEGLIGIBLE_WEIGHT, weights, 0)


def _bell_correlations(data: Measurements) -> np.ndarray:
    """(4, 3, 3) the correlations of the four Bell states, in the local axes that the settings cover best.

    For the settings XY, YX and ZZ, these are the four maximally entangled states that those determine.
    """
    operators = data.operators[data.independent]
    measured = np.diag(np.linalg.pinv(operators, rtol=1e-3) @ operators)[1:10].reshape(3, 3)
    # A pairing replaces XX, YY, ZZ only if it has a whole further correlator, or most of one.
    scores = np.sum(np.abs(_ALIGNED[:, 0]) * measured, (1, 2)) + np.eye(6)[0] / 2
    return _ALIGNED[np.argmax(scores)]
