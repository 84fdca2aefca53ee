"""Reading the tensors of a PyTorch state file, without PyTorch and without running anything in it.

The file is a zip archive of raw storages, and a pickle that says how they are laid out.
"""

import collections
import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

# A small zip file can unpack to any size, so both sizes are checked before anything is read.
MAX_BYTES = 8 << 30
_MAX_PICKLE_BYTES = 4 << 20
_STORAGES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "LongStorage": "<i8", "BoolStorage": "?"}


def _tensor(
    storage: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int], *_: Any
) -> np.ndarray:
    if math.prod(shape) * storage.itemsize > MAX_BYTES:
        raise ValueError(f"a tensor of shape {shape} is over the limit of {MAX_BYTES >> 30} GiB")
    # NumPy checks that the view stays within its buffer.
    size = storage.itemsize
    return np.ndarray(
        tuple(shape), storage.dtype, storage, int(offset) * size, [int(n) * size for n in strides]
    )


class _Reader(pickle.Unpickler):
    """An unpickler for a dictionary of tensors only. The few names that it accepts resolve to code here."""

    def __init__(self, archive: zipfile.ZipFile, folder: str, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        self._archive, self._folder = archive, folder
        self._storages: dict[str, bytes] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        # New functions each time, because a pickle can set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: collections.OrderedDict()
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _tensor(*arguments)
        raise ValueError(f"it holds a {module:.60}.{name:.60}, and only tensors are read")

    def persistent_load(self, key: Any) -> np.ndarray:
        _, dtype, name, *_ = key
        if dtype not in _STORAGES.values():
            raise ValueError("a storage is of an unknown type")
        if name not in self._storages:
            self._storages[name] = self._archive.read(f"{self._folder}/data/{name}")
        return np.frombuffer(self._storages[name], dtype)


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """The state dictionary in a file that `torch.save` wrote."""
    with zipfile.ZipFile(path) as archive:
        (entry,) = (found for found in archive.infolist() if found.filename.endswith("/data.pkl"))
        if (
            sum(found.file_size for found in archive.infolist()) > MAX_BYTES
            or entry.file_size > _MAX_PICKLE_BYTES
        ):
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 30} GiB, or lists too many tensors")
        content = archive.read(entry)
        for operation, argument, _ in pickletools.genops(content):
            # The unpickler would allocate a table up to any index that it is given.
            if operation.proto > 2 or ("PUT" in operation.name and argument > len(content)):  # type: ignore[operator]
                raise ValueError("its pickle is not one that torch.save writes")
        state = _Reader(archive, entry.filename.rpartition("/")[0], content).load()
    return {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
