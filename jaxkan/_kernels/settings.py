"""The static description of a layer: its settings and its sizes."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxkan._arrays import Array

IMPLEMENTATIONS = ("auto", "xla", "fused")
FUSED_JAX = (0, 11, 2)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a layer computes apart from its arrays."""

    degree: int = 3
    base: str = "silu"
    dtype: str | None = None
    precision: str | None = "highest"
    implementation: str = "auto"

    @classmethod
    def of(
        cls, degree: int, base: str, dtype: Any, precision: Any, implementation: str = "auto"
    ) -> "Settings":
        """From the constructor's arguments, as plain values."""
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"dtype must be a floating type such as jnp.bfloat16, but is {dtype!r}.")
        dtype = None if dtype is None else jnp.dtype(dtype).name
        try:
            precision = None if precision is None else jax.lax.Precision(precision).name.lower()
        except ValueError:
            raise ValueError(
                f"precision must be one jax.lax.Precision or its name, but is {precision!r}: "
                "for bfloat16 operands pass dtype=."
            ) from None
        if implementation not in IMPLEMENTATIONS:
            raise ValueError(
                f"implementation must be one of {', '.join(IMPLEMENTATIONS)}, but is {implementation!r}."
            )
        if implementation == "fused" and jax.__version_info__ < FUSED_JAX:
            raise ValueError(
                f"implementation='fused' needs JAX {'.'.join(map(str, FUSED_JAX))} or later, but this is JAX "
                f"{jax.__version__}: upgrade JAX, which needs Python 3.12, or pass implementation='auto'."
            )
        return cls(int(degree), base, dtype, precision, implementation)

    def describe(self) -> dict[str, Any]:
        """The settings that files hold. The implementation suits a machine, and is no part of the model."""
        return {name: value for name, value in vars(self).items() if name != "implementation"}


class Shape(NamedTuple):
    """A layer's sizes."""

    inputs: int
    outputs: int
    grid: int
    degree: int

    @classmethod
    def of(cls, weight: Array, settings: Settings) -> Self:
        outputs, inputs, features = weight.shape[-3:]
        return cls(inputs, outputs, features - settings.degree - 1, settings.degree)

    @property
    def features(self) -> int:
        """Weights on an edge: one for each basis function, and one for the base activation."""
        return self.grid + self.degree + 1
