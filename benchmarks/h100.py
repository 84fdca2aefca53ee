"""Compiling for an H100 with no device, and reading the cost of the result off its HLO.

This needs `jax[cuda13]`, and a process that starts with `ENVIRONMENT`. Nothing is autotuned, so a real
device may fuse a little differently.
"""

import contextlib
import ctypes
import functools
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_gpu_autotune_level=0",
    # Mosaic GPU then prints each kernel's PTX, and the assembler's count of registers and spills.
    "MOSAIC_GPU_DUMP_PTX": "1",
    "MOSAIC_GPU_DUMP_PTXAS": "1",
}

# An H100 SXM5: what a copy reaches, and the usual rates of float32 and of bfloat16 matmuls.
BYTES_A_SECOND = 3e12
FLOPS = {"float32": 51e12, "bfloat16": 800e12}

_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 80995 << 20,
    "memory_bandwidth": 3_352_320_000_000,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
}


@dataclass(frozen=True)
class Cost:
    """What one run of a compiled program does.

    Attributes:
        kernels: Launches, with a loop's counted once for each trip.
        moved: Bytes that the kernels read and write. Each counts an array once, as if its cache were perfect.
        scratch: Bytes of temporary buffers.
        scatters: Scatter operations, which a GPU runs with atomic adds.
        fused: Launches of Pallas kernels.
        registers: The most registers that a thread of a Pallas kernel uses.
        spilled: Bytes that the Pallas kernels spill from registers, or keep on the stack.
        atomics: Atomic instructions in the Pallas kernels.
    """

    kernels: int
    moved: int
    scratch: int
    scatters: int
    fused: int
    registers: int
    spilled: int
    atomics: int


@functools.cache
def _sharding() -> Any:
    import jax
    from jax.experimental import topologies

    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = (
        f'gpu_device_info {{ {fields} cuda_compute_capability {{ major: 9 }} }} platform_name: "CUDA" '
        'device_description_str: "NVIDIA H100 80GB HBM3" '
        "dnn_version_info { major: 9 } runtime_version { major: 13 }"
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


@contextlib.contextmanager
def _compiler_output() -> Iterator[list[str]]:
    """Collect what native code prints. The list holds it once the block has ended."""
    printed: list[str] = []
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile("w+") as file:
        try:
            for stream in saved:
                os.dup2(file.fileno(), stream)
            yield printed
        finally:
            ctypes.CDLL(None).fflush(None)
            for stream, copy in saved.items():
                os.dup2(copy, stream)
                os.close(copy)
        file.seek(0)
        printed.append(file.read())


def compile_for_h100(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function`, compiled for arrays of the shapes and types of `arguments`."""
    import jax

    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=_sharding()), arguments)
    return jax.jit(function).lower(*shapes).compile()


def cost(function: Callable[..., Any], *arguments: Any) -> Cost:
    """Compile `function` and count. A Pallas kernel's registers show only the first time in a process."""
    with _compiler_output() as printed:
        compiled = compile_for_h100(function, *arguments)
    text, log = compiled.as_text(), printed[0]
    found = list(launches(text))
    return Cost(
        kernels=sum(launch.trips for launch in found),
        moved=sum(launch.trips * launch.moved for launch in found),
        scratch=compiled.memory_analysis().temp_size_in_bytes,
        scatters=text.count(" scatter("),
        fused=sum(launch.trips for launch in found if launch.pallas),
        registers=max(map(int, re.findall(r"Used (\d+) registers", log)), default=0),
        spilled=sum(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", log))),
        atomics=len(re.findall(r"\b(?:atom|red|cp\.reduce)\.", log)),
    )


class Launch(NamedTuple):
    name: str
    trips: int
    moved: int
    pallas: bool


class _Instruction(NamedTuple):
    size: int  # of its result, in bytes
    operation: str
    operands: list[str]
    attributes: str


_Computation = dict[str, _Instruction]
# These only name or rearrange buffers, and launch nothing.
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
    "fusion-done",
}
_LINE = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)")


def _bytes(shape: str) -> int:
    arrays = re.findall(r"\b[a-z]+?(\d*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays)


def _parse(text: str) -> dict[str, _Computation]:
    """The computations of an HLO module by name, with the entry under ""."""
    computations: dict[str, _Computation] = {}
    for entry, name, body in re.findall(r"(?ms)^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text):
        instructions = computations["" if entry else name] = {}
        for result, shape, operation, operands, attributes in _LINE.findall(body):
            if "cublas" in attributes:
                shape = shape.partition("}")[0]  # The second result is a workspace, and mostly untouched.
            instructions[result] = _Instruction(
                _bytes(shape), operation, re.findall(r"%([^\s,]+)", operands), attributes
            )
    return computations


def _fusion_bytes(body: _Computation) -> int:
    """A fusion's traffic. It reads only the slices that it takes, and updates a slice in place."""
    sources: dict[str, str] = {}
    for name, instruction in body.items():
        sources[name] = sources[instruction.operands[0]] if instruction.operation == "bitcast" else name
    read = {name: 0 for name, instruction in body.items() if instruction.operation == "parameter"}
    written = [*body.values()][-1].size
    for instruction in body.values():
        for place, operand in enumerate(map(sources.__getitem__, instruction.operands)):
            if operand not in read or instruction.operation == "bitcast":
                continue
            if place == 0 and instruction.operation == "dynamic-update-slice":
                written -= instruction.size - body[instruction.operands[1]].size
            elif place == 0 and instruction.operation in ("slice", "dynamic-slice"):
                read[operand] += instruction.size
            else:
                read[operand] = body[operand].size
    return max(written, 0) + sum(min(size, body[name].size) for name, size in read.items())


def launches(text: str) -> Iterator[Launch]:
    """The kernels that a compiled module launches. A loop of unknown length counts as one trip."""
    computations = _parse(text)

    def walk(computation: _Computation, count: int) -> Iterator[Launch]:
        for name, (size, operation, operands, attributes) in computation.items():
            called = re.search(r"(?:calls|body|to_apply)=%([^\s,]+)", attributes)
            if operation in ("while", "call") and called:
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
                yield from walk(computations[called[1]], count * int(trips[1] if trips else 1))
            elif operation in ("fusion", "fusion-start") and called:
                yield Launch(name, count, _fusion_bytes(computations[called[1]]), False)
            elif operation not in _FREE:
                moved = size + sum(computation[operand].size for operand in set(operands))
                yield Launch(name, count, moved, "mosaic_gpu" in attributes)

    return walk(computations[""], 1)
