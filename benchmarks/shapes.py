"""The networks and batches that the speed suite times."""

import argparse
import itertools
import math
import random
import re
from dataclasses import dataclass
from typing import Self

MOST_WORK = 2e9
# A layer with this many inputs and outputs spends most of its time in matmuls.
WIDE = 64


@dataclass(frozen=True)
class Shape:
    """A cubic KAN and a batch size, written WIDTHS:GRID:BATCH."""

    widths: tuple[int, ...]
    grid: int
    batch: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"(\d+(?:[-,]\d+)+):(\d+):(\d+)", text.strip())
        numbers = [int(number) for number in re.findall(r"\d+", text)] if found else [0]
        if min(numbers) < 1:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a shape: write WIDTHS:GRID:BATCH, all above 0, as in 9-6-3-1:5:1024."
            )
        return cls(tuple(numbers[:-2]), *numbers[-2:])

    def __str__(self) -> str:
        return f"{'-'.join(map(str, self.widths))}:{self.grid}:{self.batch}"

    @property
    def work(self) -> int:
        """Multiply-adds in a dense forward pass: batch x edges x (grid + 4)."""
        return self.batch * sum(a * b for a, b in itertools.pairwise(self.widths)) * (self.grid + 4)

    @property
    def wide(self) -> bool:
        """Whether the layer with the most edges is wide."""
        return min(max(itertools.pairwise(self.widths), key=math.prod)) >= WIDE


STANDARD = (
    Shape((9, 6, 3, 1), 5, 1024),
    Shape((9, 6, 3, 1), 5, 65536),
    Shape((2, 5, 1), 100, 16384),
    Shape((32, 32, 1), 50, 4096),
    Shape((64, 64, 64, 1), 10, 4096),
    Shape((784, 64, 10), 5, 512),
    Shape((256, 256, 256), 5, 1024),
)


def draw(
    count: int, seed: int, batches: tuple[int, int] = (32, 65536), most_work: float = MOST_WORK
) -> list[Shape]:
    """Networks of two or three layers, log-uniform in width, grid and batch, within `most_work`."""
    rng = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    shapes: list[Shape] = []
    while len(shapes) < count:
        widths = tuple(between(2, 784) for _ in range(rng.choice((3, 4))))
        shape = Shape(widths, between(3, 200), between(*batches))
        if shape.work <= most_work:
            shapes.append(shape)
    return shapes
