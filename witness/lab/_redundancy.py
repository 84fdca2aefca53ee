"""Tests of counts against themselves, and how far each failure widens the region that a verdict covers.

A qubit's marginal cannot depend on the other's setting, and a steady source gives every basis the same total.
Three faults break these rules, and each is allowed for in its own shape: unequal detectors, a source that
flickers from count to count, and a state that changes from setting to setting.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from witness.lab._counts import PORTS, Counts
from witness.lab._measurements import Measurements

# The flicker that is allowed for where too few counts repeat each other to bound it. It is generous for a
# laser-pumped source, and the verdict names it.
FLICKER = 0.1
# Where no count repeats another, that much would leave nothing provable, and a steady source is assumed. A
# good laser still varies by a percent or two, so a proof from such projectors must survive this much.
_LEAST_FLICKER = 0.02
# The logarithm of the ratio of two efficiencies is seldom beyond this, a factor of 2. It is the width of a
# Gaussian prior that regularises the fit.
_USUAL_IMBALANCE = 0.7
# The fit's limit: a detector at exp(-1.2) = 30% of its partner is no likelier than any other cause.
_LARGEST_IMBALANCE = 1.2
# Odds of a million to one settle a bit order, as a difference in chi-square.
_DECISIVE = 2 * np.log(1e6)


class Findings(NamedTuple):
    """What the tests found, and so what a verdict must allow for beside the counting noise.

    Attributes:
        low, high: (m,) the range of the estimates over the detector efficiencies that the data suggests.
        shift: The largest disagreement among marginals that those do not explain.
        excess: The part of `shift` that is beyond its own noise.
        scatter: The flicker that is stated or that the counts suggest. Some state must fit within it.
        flicker: The flicker that a proof allows for, which is at least that.
        fallback_flicker: The flicker to allow for once any fault shows, if the data cannot measure it.
        undetected: (k, m) the estimates under imbalances too small for the tests to show, if they matter.
        faults: A sentence for each test that failed.
        assumptions: What the data has too little redundancy to test.
    """

    low: np.ndarray
    high: np.ndarray
    shift: float = 0.0
    excess: float = 0.0
    scatter: float = 0.0
    flicker: float = 0.0
    fallback_flicker: float = 0.0
    undetected: np.ndarray | None = None
    faults: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()

    def assuming(self, *more: str) -> "Findings":
        return self._replace(assumptions=(*self.assumptions, *more))


class _Marginals:
    """Each qubit's marginal in each complete basis, as a function of the detectors' imbalance.

    The imbalance is, for each side, the logarithm of the efficiency of its + detector over that of its -.
    Marginals of the same qubit and axis form a group, and must agree. `dof` counts those constraints.
    """

    def __init__(self, counts: Counts) -> None:
        outcome = counts.outcome
        signal = np.bincount(outcome, counts.signal).reshape(-1, 4)
        live = signal.sum(1) > 0
        self.signal = signal[live]
        self.variances = np.bincount(outcome, counts.variances * counts.weights**2).reshape(-1, 4)[live]
        sides = counts.sides[np.unique(counts.basis, return_index=True)[1]][live]
        self.groups = np.unique(2 * sides + [0, 1], return_inverse=True)[1].reshape(-1, 2)
        self.dof = self.groups.size - len(np.unique(self.groups))

    def deviations(self, imbalance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each marginal less its group's pooled mean, or less 0 if none repeats; and its standard error."""
        gains = np.exp(PORTS @ imbalance / 2)
        signal, variances = self.signal / gains, self.variances / gains**2
        totals = np.maximum(signal.sum(1, keepdims=True), 1e-3 * np.abs(signal).sum(1, keepdims=True))
        means = signal @ PORTS / totals
        shots = np.repeat(totals**2 / variances.sum(1, keepdims=True), 2, 1)
        groups = self.groups.ravel()
        pooled = np.bincount(groups, (shots * means).ravel()) / np.bincount(groups, shots.ravel())
        centres = pooled[self.groups] * bool(self.dof)
        # The binomial variance is the sound one for a few counts, and the propagated one with a background.
        propagated = (variances[..., None] * (PORTS - centres[:, None]) ** 2).sum(1) / totals**2
        return (means - centres).ravel(), np.sqrt(np.maximum(propagated, (1 - centres**2) / shots)).ravel()

    def scores(self, imbalance: np.ndarray) -> np.ndarray:
        """The deviations in standard errors. Their squares sum to a chi-square."""
        return np.divide(*self.deviations(imbalance))

    def polarised(self, level: float) -> bool:
        """Whether the marginals differ significantly from 0."""
        groups = self.groups.ravel()
        sums = np.bincount(groups, (self.signal @ PORTS).ravel())
        variances = np.bincount(groups, self.variances.sum(1).repeat(2))
        return bool(np.sum(sums**2 / variances) > special.chdtri(len(sums), level))

    def fit(self) -> optimize.OptimizeResult:
        """The imbalance that explains the marginals best. Twice its `cost` is the chi-square that is left."""
        limits = {"bounds": (-_LARGEST_IMBALANCE, _LARGEST_IMBALANCE), "xtol": 1e-5}
        return optimize.least_squares(
            lambda x: np.append(self.scores(x), x / _USUAL_IMBALANCE), [0, 0], **limits
        )


def refutes(counts: Counts, other: Counts) -> bool:
    """Whether the marginals agree decisively better in `counts` than in `other`, whatever the detectors."""
    if not (counts.complete and other.complete and (marginals := _Marginals(counts)).dof):
        return False
    good, bad = 2 * marginals.fit().cost, 2 * _Marginals(other).fit().cost
    return bool(bad - good > _DECISIVE * max(1, good / marginals.dof))


def examine(data: Measurements, level: float, tail: float) -> Findings:
    """Run each test that the data allows, with false alarms at the rate `level`.

    The bound on flicker suits intervals whose sides each fail with probability `tail`.
    """
    plain, counts = Findings(data.estimates, data.estimates), data.counts
    if data.exact or data.lacks:
        return plain
    if counts is None:
        corrected = not np.allclose(np.linalg.norm(data.operators, axis=1), 1)  # Readout error shrinks them.
        readout = ["unbiased readout"] * (not corrected)
        return plain.assuming("equal detectors", *readout, "a steady source", "independent correlators")
    found, imbalance = _detectors(counts, plain, level)
    if counts.complete and counts.simultaneous:
        return _settings(counts, found, imbalance, level)
    return _flicker(counts, found, imbalance, level, tail)


def _detectors(counts: Counts, found: Findings, level: float) -> tuple[Findings, np.ndarray]:
    """Test for unequal detectors, and return the findings with the (2,) fitted imbalance, or zeros.

    This is a likelihood-ratio test on the marginals, with two degrees of freedom. If it fails, the verdict
    must hold for every imbalance in the fit's confidence ellipse, and for equal detectors too.
    """
    assumed = found.assuming("equal detectors")
    if not counts.complete:
        return assumed, np.zeros(2)
    marginals, threshold = _Marginals(counts), special.chdtri(2, level)
    unchanged = found if marginals.dof else assumed
    before = np.sum(marginals.scores(np.zeros(2)) ** 2)
    # An imbalance moves a correlator by its product with a marginal. So it takes a polarised source for one
    # that is too small to show to matter, and it is then allowed for to one standard error.
    sensitive = marginals.dof and marginals.polarised(level)
    if before < threshold and not sensitive:
        return unchanged, np.zeros(2)
    fit = marginals.fit()
    dof = max((marginals.dof or marginals.groups.size) - 2, 1)
    noise = max(1, 2 * fit.cost / dof)

    def within(chi_square: float) -> np.ndarray:
        """The estimates for equal detectors, the best fit, and 16 imbalances that fit this much worse."""
        angles = np.arange(16) * np.pi / 8
        ellipse = np.linalg.cholesky(chi_square * np.linalg.inv(fit.jac.T @ fit.jac))
        limit = np.maximum(np.abs(fit.x), _USUAL_IMBALANCE)
        boundary = np.clip(fit.x + (ellipse @ [np.cos(angles), np.sin(angles)]).T, -limit, limit)
        return np.array(
            [counts.estimates(np.exp(counts.signs @ x / 2)) for x in (np.zeros(2), fit.x, *boundary)]
        )

    # Where no marginal repeats, the source itself may have them. Detectors are suspected only if they fit.
    fits = marginals.dof or 2 * fit.cost < special.chdtri(dof, level / 100)
    if not fits or before - 2 * fit.cost < threshold * noise:
        return unchanged._replace(undetected=within(1) if sensitive else None), np.zeros(2)
    estimates = within(threshold * noise)
    symptom = "depend on the other qubit's setting" if marginals.dof else "are biased"
    remedy = (
        "; --efficiency would correct it."
        if marginals.dof
        else ". A polarised source gives the same counts, so pass --efficiency only from a calibration. "
        "Settings that share one qubit's axis, such as ZZ, ZX and XZ, can tell the two apart."
    )
    fault = (
        f"The marginals {symptom}, as with unequal detectors: the - detectors would count "
        f"{np.exp(-fit.x[0]):.0%} and {np.exp(-fit.x[1]):.0%} of what the + detectors do. The verdict "
        f"covers that{remedy}"
    )
    return unchanged._replace(low=np.min(estimates, 0), high=np.max(estimates, 0), faults=(fault,)), fit.x


def _settings(counts: Counts, found: Findings, imbalance: np.ndarray, level: float) -> Findings:
    """A chi-square test that the marginals agree once the detectors' imbalance is taken out.

    If they do not, the state or the analysers changed between settings.
    """
    marginals = _Marginals(counts)
    found = found if counts.readout.any() else found.assuming("unbiased readout")
    if not marginals.dof:  # A fault could then be that the outcomes were counted in turn after all.
        found = found.assuming("a steady state", "outcomes counted together")
        return found._replace(fallback_flicker=FLICKER)
    deviations, noise = marginals.deviations(imbalance)
    if np.sum((deviations / noise) ** 2) < special.chdtri(marginals.dof, level):
        return found
    # One standard error is taken off, so that a setting with few shots does not set the size.
    shift = float(np.max(np.abs(deviations) - noise, initial=0))
    excess = float(np.max(np.abs(deviations) + special.ndtri(level / noise.size) * noise, initial=0))
    cause = "drift between settings, or analysers that are not what their labels say"
    if refutes(counts.swapped(), counts):
        cause, found = "swapped bits: with the other --bit-order they agree", found._replace(faults=())
    fault = f"A qubit's marginals differ by {shift:.2g} with the other's setting, probably from {cause}."
    return found._replace(shift=shift, excess=excess, faults=(*found.faults, fault))


def _flicker(counts: Counts, found: Findings, imbalance: np.ndarray, level: float, tail: float) -> Findings:
    """Counts taken one after another scatter by the source's flicker as well as by their own noise.

    With the variance of a count raised by (flicker x count)^2, the best linear fit leaves a chi-square. The
    flicker is raised until that is as small as Student's t requires of a variance that was itself estimated.
    This applies whether or not the misfit is significant: two totals can agree by luck.
    """
    exposure = counts.exposure * np.exp(counts.signs @ imbalance / 2)
    dof = len(exposure) - np.linalg.matrix_rank(counts.projectors, rtol=1e-3)
    stated = counts.flicker
    if not dof:
        flicker = _LEAST_FLICKER if stated is None and not counts.complete else stated or 0
        return found._replace(scatter=stated or 0, flicker=flicker, fallback_flicker=FLICKER).assuming(
            _steady(stated)
        )

    def misfit(flicker: float) -> float:
        noise = np.sqrt(counts.variances + (flicker * counts.counts) ** 2)
        design = counts.projectors * (exposure / noise)[:, None]
        target = (counts.counts - counts.accidentals) / noise
        return float(np.sum((design @ np.linalg.lstsq(design, target, rcond=1e-9)[0] - target) ** 2))

    def flicker_at(chi_square: float) -> float:
        """The flicker, from 0 to 1, at which the misfit falls to this chi-square."""
        if misfit(0) <= chi_square:
            return 0.0
        return 1.0 if misfit(1) >= chi_square else optimize.brentq(lambda x: misfit(x) - chi_square, 0, 1)

    # A fitted imbalance has used up two degrees of freedom.
    dof = max(dof - 2 * imbalance.any(), 1)
    fitted = flicker_at(dof)
    bound = flicker_at(dof * (special.ndtri(tail) / special.stdtrit(dof, tail)) ** 2)
    failed = misfit(stated or 0) > special.chdtri(dof, level)
    cap = FLICKER if stated is None or failed else stated
    flicker = max(min(bound, cap), stated or 0, fitted if failed else 0)
    if flicker < bound:
        found = found.assuming(_steady(flicker))
    if failed:
        fault = (
            f"The totals and marginals of the bases disagree, as if each count were off by {fitted:.1%}. "
            "The likely cause is a source that flickers or drifts, or unequal exposures. "
            f"The verdict allows {flicker:.1%}."
        )
        found = found._replace(faults=(*found.faults, fault))
    return found._replace(scatter=flicker, flicker=flicker)


def _steady(flicker: float | None) -> str:
    return f"a source steady to {100 * flicker:.2g}%" if flicker else "a steady source"
