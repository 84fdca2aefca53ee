"""Two penalties on what u does between the user's points.

Knots that gather at a front are closer together than the points. A ripple between the points then violates no
condition, but the equation carries it along, and it moves the front. A smoothness penalty on the splines
cannot prevent this, since the same splines have to be steep nearby.

The user has stated no condition between the points. So each penalty is capped at a share of the loss. Where
it is wrong, as across a hole or an interface, it then cannot outweigh the conditions.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxkan._arrays import Array
from jaxkan._equations import sampling
from jaxkan._equations.conditions import Checked, is_small
from jaxkan._equations.lookups import Tables
from jaxkan._equations.programs import CHUNK, Programs, Term
from jaxkan._model.network import Network

# The fourth difference along a chord is nearly 0 for a smooth u, and about a third of a bump's height.
_DIFFERENCE = np.array([1.0, -4, 6, -4, 1])
# The neighbours that each point is linked to. For random points on a line, all 16 lie on one side once in
# 30,000 times, so the graph is almost always connected.
_NEIGHBOURS = 16
# Only the longest chords are kept, since those can hide the largest ripples.
_MOST_CHORDS = 2 * CHUNK
# The new points that a round evaluates, and those of them that it trains on. The second is about a quarter of
# a round's usual rows.
_CANDIDATES, _DRAWN = 32 * CHUNK, 8 * CHUNK
# The most that each penalty adds up to, as a share of the loss. A boundary may really be steep.
_BOUNDARY_SHARE, _INTERIOR_SHARE = 0.1, 1.0


def _fourth_difference(u: Callable[[Array], Array], chord: Array, _unknowns: Array) -> Array:
    ends = chord.reshape(2, -1)
    return _DIFFERENCE @ jax.vmap(u)(jnp.linspace(ends[0], ends[1], len(_DIFFERENCE)))


def _chords(points: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Segments between neighbouring points, as their ends (n, 2, in).

    They are the edges of the points' minimum spanning tree, with each input measured in units of `size`.
    """
    from scipy.sparse import csgraph, csr_array
    from scipy.spatial import KDTree

    points = np.unique(points, axis=0)
    near = min(_NEIGHBOURS + 1, len(points))
    lengths, others = KDTree(points / size).query(points / size, np.arange(1, near + 1))
    starts = near * np.arange(len(points) + 1, dtype=np.int32)
    graph = csr_array((lengths.ravel(), others.ravel().astype(np.int32), starts))
    return points[np.transpose(csgraph.minimum_spanning_tree(graph).nonzero())]


def _is_equation(condition: Checked, inputs: int) -> bool:
    """Whether a condition can be evaluated at new points.

    It can if it has many points, with the same value and weight for all, and no further columns.
    """
    varies = np.ptp(condition.values, axis=0).any() or np.ptp(condition.weight)
    return len(condition.points) >= CHUNK and condition.points.shape[1] == inputs and not varies


class Gaps:
    """The penalties of one problem. `size` is each input's spread, and `rows` are the training rows."""

    def __init__(
        self, programs: Programs, rows: Sequence[np.ndarray], size: np.ndarray, outputs: int
    ) -> None:
        self._programs, self._rows, self._size, inputs = programs, rows, size, len(size)
        conditions = programs.conditions
        small = [one for one in conditions if is_small(one, conditions) and one.points.shape[1] >= inputs > 1]
        found = (_chords(one.points[:, :inputs], size) for one in small)
        chords = np.concatenate([np.empty((0, 2, inputs)), *found])
        lengths = np.linalg.norm((chords[:, 1] - chords[:, 0]) / size, axis=1)
        chords = chords[np.argsort(-lengths)[:_MOST_CHORDS]].reshape(-1, 2 * inputs)
        bumps = Checked(
            -1, _fourth_difference, chords, np.zeros((len(chords), outputs)), np.ones(len(chords))
        )
        self._bumps = programs.alike(bumps) if len(chords) else None

    def boundary(self, network: Network, point: np.ndarray, tables: Tables, loss: float) -> list[Term]:
        """The penalty on u's fourth difference along the chords between neighbouring boundary points."""
        if self._bumps is None:
            return []
        rows = np.arange(len(self._bumps.conditions[0].points))
        scale = np.tile(1 / network.scaling[1], len(rows)) / (len(rows) * network.out_features) ** 0.5
        return [Term(self._bumps, [rows], scale).at_most(_BOUNDARY_SHARE * loss, point, tables)]

    def interior(
        self,
        network: Network,
        point: np.ndarray,
        tables: Tables,
        loss: float,
        units: Sequence[np.ndarray],
        rng: np.random.Generator,
    ) -> list[Term]:
        """The penalty on each equation's residual at new random points, which lie between its own.

        This is importance sampling in two stages. Candidates are drawn where the knots are dense, and those
        with large residuals are then preferred. The weights undo both, so the penalty estimates the
        equation's loss on new points.
        """
        terms, conditions = [], self._programs.conditions
        for number, (condition, rows, unit) in enumerate(zip(conditions, self._rows, units, strict=True)):
            if is_small(condition, conditions) or not _is_equation(condition, len(self._size)):
                continue
            odds = sampling.leverage(network, condition.points[rows]) ** 2
            anchors = rng.choice(len(rows), _CANDIDATES, p=odds / odds.sum())
            programs = self._programs.moved(number, self._between(condition.points[rows], anchors, rng))
            shares = condition.weight[0] * odds.mean() / odds[anchors] / _CANDIDATES / len(conditions)
            units_there = np.broadcast_to(unit, condition.values.shape)[rows[anchors]]
            scale = np.sqrt(shares / condition.values.shape[1])[:, None] / units_there
            sizes = np.linalg.norm(
                programs.residuals(point, tables, [np.arange(_CANDIDATES)])[0] * scale, axis=1
            )
            (finite,) = np.nonzero(np.isfinite(sizes) & (sizes > 0))
            if len(finite):
                points, priorities = (
                    programs.conditions[0].points[finite],
                    sizes[finite] / sizes[finite].mean(),
                )
                drawn, chances = sampling.sample(points, priorities + 1, _DRAWN, rng)
                term = Term(
                    programs, [finite[drawn]], (scale[finite[drawn]] / chances[:, None] ** 0.5).ravel()
                )
                terms.append(term.at_most(_INTERIOR_SHARE * loss, point, tables))
        return terms

    def _between(self, points: np.ndarray, anchors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random point on the way from each anchor to one of its nearest neighbours."""
        from scipy.spatial import KDTree

        near = KDTree(points / self._size).query(points[anchors] / self._size, _NEIGHBOURS // 2 + 1)[1]
        others = near[np.arange(len(near)), rng.integers(1, near.shape[1], len(near))]
        return points[anchors] + rng.random((len(anchors), 1)) * (points[others] - points[anchors])
