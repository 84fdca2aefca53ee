"""The platform of the default device."""

import jax


def backend() -> str:
    return jax.default_backend()
