"""The peers' virtual environments, under .bench/ or the folder that JAXKAN_BENCH names."""

import argparse
import importlib.metadata
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks import ROOT, require_known

HOME = Path(os.environ.get("JAXKAN_BENCH", ROOT / ".bench")).absolute()

# pykan and inkan share one environment, as torch is large.
PEERS = {
    "torch": ("pykan==0.2.8", "inkan==0.5.2"),
    "srigas": ("jaxkan==0.3.7",),
    "operon": ("pyoperon==0.6.2",),
}
# srigas's wheel caps the version of Python, but is pure Python and runs on later ones.
_ALONE = "--no-deps", "--ignore-requires-python"
# pykan's wheel declares no dependencies.
_PYKAN_NEEDS = "scikit-learn", "sympy", "pandas", "pyyaml", "tqdm", "matplotlib"


def interpreter(environment: str | None) -> str:
    """The Python of one of our environments, or this one, where the peer may be installed instead."""
    path = HOME / str(environment) / "bin" / "python"
    return str(path) if environment and path.exists() else sys.executable


def add_setup_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PEERS)} (default: all)")
    parser.add_argument(
        "--torch", default="torch==2.13.0", help="requirement for torch (default: %(default)s)"
    )
    parser.add_argument("--download", type=Path, help="only fetch the peers' own wheels, into this folder")
    parser.add_argument("--wheels", type=Path, help="install offline, from this folder of wheels")
    parser.add_argument(
        "--system-site-packages",
        action="store_true",
        help="install the peers alone, and reuse this interpreter's other packages",
    )


def setup(args: argparse.Namespace) -> int:
    """Create each environment, going on past a failure. Returns 1 if any failed."""
    require_known("setup", args.names, PEERS)
    if args.download:
        wanted = [peer for name in args.names or PEERS for peer in PEERS[name]]
        pip = [sys.executable, "-m", "pip", "download", "--quiet", *_ALONE, "--dest", str(args.download)]
        return subprocess.run([*pip, *wanted], check=False).returncode
    source = ["--no-index", "--find-links", str(args.wheels)] if args.wheels else []
    failed = []
    for name in args.names or PEERS:
        print(f"Setting up {HOME / name}", flush=True)
        venv.create(HOME / name, with_pip=not args.system_site_packages, symlinks=True)
        if args.system_site_packages:
            # By a path file, as venv's own option would skip the environment that this interpreter is in.
            packages = sysconfig.get_path("purelib", "venv", {"base": str(HOME / name)})
            Path(packages, "outer.pth").write_text("\n".join(site.getsitepackages()), encoding="utf-8")
            wanted = [*_ALONE, *PEERS[name]]
        else:
            needs = {"torch": [args.torch, *_PYKAN_NEEDS], "srigas": _our_jax()}
            wanted = [*PEERS[name], *needs.get(name, [])]
        pip = [interpreter(name), "-m", "pip", "install", "--quiet", *source]
        if subprocess.run([*pip, *wanted], check=False).returncode:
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
