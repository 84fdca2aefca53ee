"""The paper, run again from the start."""

from witness.study._output import reproduce

__all__ = ["reproduce"]
