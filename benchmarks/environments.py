"""The peers' virtual environments, under .bench/."""

import argparse
import importlib.metadata
import subprocess
import sys
import venv
from pathlib import Path

from benchmarks import ROOT, require_known

HOME = ROOT / ".bench"

# pykan and inkan share one environment, as torch is large. pykan's wheel declares no dependencies.
REQUIREMENTS = {
    "torch": (
        "pykan==0.2.8",
        "inkan==0.5.2",
        "scikit-learn",
        "sympy",
        "pandas",
        "pyyaml",
        "tqdm",
        "matplotlib",
    ),
    "srigas": ("jaxkan==0.3.7",),
}


def interpreter(environment: str | None) -> str:
    """The Python of one of our environments, or this one, where the peer may be installed instead."""
    path = HOME / str(environment) / "bin" / "python"
    return str(path) if environment and path.exists() else sys.executable


def add_setup_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(REQUIREMENTS)} (default: all)"
    )
    parser.add_argument(
        "--torch", default="torch==2.13.0", help="requirement for torch (default: %(default)s)"
    )
    parser.add_argument("--wheels", type=Path, help="install offline, from this folder of wheels")
    parser.add_argument(
        "--system-site-packages", action="store_true", help="reuse the base interpreter's torch and JAX"
    )


def setup(args: argparse.Namespace) -> int:
    """Create each environment, going on past a failure. Returns 1 if any failed."""
    require_known("setup", args.names, REQUIREMENTS)
    source = ["--no-index", "--find-links", str(args.wheels)] if args.wheels else []
    failed = []
    for name in args.names or REQUIREMENTS:
        print(f"Setting up {HOME / name}", flush=True)
        venv.create(HOME / name, with_pip=True, symlinks=True, system_site_packages=args.system_site_packages)
        framework = [args.torch] if name == "torch" else _our_jax()
        pip = [interpreter(name), "-m", "pip", "install", "--quiet", *source]
        if subprocess.run([*pip, *framework, *REQUIREMENTS[name]], check=False).returncode:
            failed.append(name)
    if failed:
        print(f"pip failed for {', '.join(failed)}; those peers will show as missing.", file=sys.stderr)
    return int(bool(failed))


def _our_jax() -> list[str]:
    """Pins that give a JAX peer the same compiler and accelerator plug-ins as jaxkan has here."""
    installed = {
        found.name.lower().replace("_", "-"): found.version for found in importlib.metadata.distributions()
    }
    pins = []
    for name, version in installed.items():
        if name in ("jax", "jaxlib", "flax", "optax", "libtpu") or name.startswith(("jax-cuda", "jax-rocm")):
            extra = "[with-cuda]" if name.startswith("jax-cuda") and name.endswith("plugin") else ""
            pins.append(f"{name}{extra}=={version}")
    return pins
