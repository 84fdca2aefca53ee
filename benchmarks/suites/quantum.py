"""The PPT check and the state sampler against vectorised NumPy.

The PPT check runs on complex64 states with its validation on; NumPy's `eigvalsh` gets their partial
transposes ready-made. The NumPy sampler follows the paper: X-states, PPT labels, and conjugation by local
Haar unitaries. A second NumPy sampler, with this project's shortcuts, shows what is owed to JAX alone.
"""

import argparse
import functools
from collections.abc import Callable

import numpy as np

from benchmarks.report import Check, Points, Report, Table
from benchmarks.timing import interleave, once

_BELL = np.array([[-1, -1, -1], [-1, 1, 1], [1, -1, 1], [1, 1, -1]], np.float32)
_PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]], np.complex64)
_PAIRS = np.einsum("aij,bkl->abikjl", _PAULI, _PAULI).reshape(9, 16)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=250_000, help="states per call (default: %(default)s)")


def by_the_paper(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Correlators and labels of the general family, through density matrices."""
    t = rng.dirichlet(np.ones(4), n).astype(np.float32) @ _BELL
    rho = (np.eye(4, dtype=np.float32) + (t @ _PAIRS[::4]).reshape(n, 4, 4)) / 4
    labels = np.linalg.eigvalsh(rho.reshape(n, 2, 2, 2, 2).swapaxes(2, 4).reshape(n, 4, 4))[:, 0] < 0
    column = rng.standard_normal((2, n, 4), np.float32).view(np.complex64)
    column /= np.linalg.norm(column, axis=-1, keepdims=True)
    first, second = np.stack([column, column[..., ::-1].conj() * np.array([-1, 1], np.float32)], -1)
    unitary = (first[:, :, None, :, None] * second[:, None, :, None, :]).reshape(n, 4, 4)
    return ((unitary @ rho @ unitary.conj().mT).reshape(n, 16) @ _PAIRS.conj().T).real, labels


def by_rotations(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The same, by rotating the correlation matrix and labelling in closed form."""
    from scipy.spatial.transform import Rotation

    t = rng.dirichlet(np.ones(4), n) @ _BELL
    first, second = (Rotation.from_quat(q).as_matrix() for q in rng.standard_normal((2, n, 4)))
    return (first * t[:, None] @ second.mT).reshape(n, 9), np.abs(t).sum(1) > 1


def run(args: argparse.Namespace) -> Report:
    import jax

    import witness

    def finished(function: Callable[..., object], *arguments: object) -> Callable[[], object]:
        return lambda: jax.block_until_ready(function(*arguments))

    n, key, rng = args.rows, jax.random.key(0), np.random.default_rng(0)
    ours = {f"sample, {name}": finished(witness.sample, key, n, name) for name in witness.FAMILIES}
    ours["sample, general, noise 0.1"] = finished(witness.sample, key, n, "general", 0.1)
    first = {name: once(function) for name, function in ours.items()}
    rho = witness.sample(key, n, "hilbert-schmidt").density()
    for function in (witness.min_pt_eigenvalue, witness.is_entangled):
        ours[function.__name__] = finished(function, rho)
        first[function.__name__] = once(ours[function.__name__])
    ours["is_entangled under jit"] = finished(jax.jit(witness.is_entangled), rho)
    transposed = np.asarray(witness.partial_transpose(rho))
    theirs: dict[str, Callable[[], object]] = {
        "NumPy eigvalsh": functools.partial(np.linalg.eigvalsh, transposed),
        "NumPy sampler": functools.partial(by_the_paper, rng, n),
        "NumPy sampler by rotations": functools.partial(by_rotations, rng, n),
    }
    times = interleave({**ours, **theirs}, seconds=0.6, rounds=3)
    rates = {name: n / timing.median / 1e6 for name, timing in times.items()}
    truth = np.linalg.eigvalsh(transposed.astype(complex))[:, 0]
    error = float(np.abs(np.asarray(witness.min_pt_eigenvalue(rho)) - truth).max())
    ratios = (
        ("min_pt_eigenvalue", "NumPy eigvalsh", 10),
        ("is_entangled", "NumPy eigvalsh", 50),
        ("sample, general", "NumPy sampler", 8),
        ("sample, general", "NumPy sampler by rotations", None),
    )
    checks = [Check(f"{a} / {b}", rates[a] / rates[b], at_least=target) for a, b, target in ratios]
    checks.append(Check("largest error of min_pt_eigenvalue", error, at_most=2e-6))
    rows = [(name, times[name], rates[name], first.get(name)) for name in times]
    return Report(
        "The PPT check and the sampler",
        [Table(f"{n:,} states a call", ("function", "time", "million a second", "first call, s"), rows)],
        checks,
        {"rows": n, "times": times, "first_call": first},
        [Points("million states a second", list(rates), {"rate": list(rates.values())})],
        device="" if jax.default_backend() == "cpu" else jax.devices()[0].device_kind,
    )
