"""The IDX format, in which MNIST and its relatives come: one array a file, perhaps compressed."""

import gzip
import lzma
import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.errors import JbenchError

MAX_BYTES = 2**30
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# Such as train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte and emnist-digits-test-images-idx3-ubyte.
_NAME = re.compile(
    r"(?P<set>.*?)(?P<split>train|t10k|test|val|valid|validation)?[-_.]?(?P<role>images|labels)"
    r"[-_.]idx\d?([-_.]\w+?)?(\.[gx]z)?",
    re.IGNORECASE,
)
_ANY_NAME = re.compile(r".*[-_.]idx\d([-_.](u?byte|short|int|float|double))?(\.[gx]z)?|.*\.idx(\.gz)?", re.IGNORECASE)
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7": lzma.open}
_SPLITS = {"": "train", "t10k": "test", "valid": "val", "validation": "val"}


def is_idx(path: Path) -> bool:
    """Whether the path is an IDX file, or a folder that holds some, going by their names."""
    return bool(_named_files(path)) if path.is_dir() else bool(_ANY_NAME.fullmatch(path.name))


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """The images and labels of a data set, named as in an `.npz` file: x and y, or x_train, y_train, x_test...

    `path` is their folder, or any one of them.
    """
    if not path.exists():
        raise JbenchError(f"There is no file {path}. Check the path.")
    named = _named_files(path if path.is_dir() else path.parent)
    if not path.is_dir():
        if path not in named:
            raise JbenchError(
                f"Name IDX files as MNIST does: train-images-idx3-ubyte, train-labels-idx1-ubyte. Not {path.name}."
            )
        named = {file: parts for file, parts in named.items() if parts[0] == named[path][0]}
    if len({parts[0] for parts in named.values()}) > 1:
        raise JbenchError(f"{path} holds several data sets. Give --data one file of the set that you mean.")
    files = {(split, role): file for file, (_, split, role) in named.items()}
    splits = list(dict.fromkeys(split for split, _ in files))
    arrays = {}
    for split in splits:
        for role, other, letter in (("images", "labels", "x"), ("labels", "images", "y")):
            if (split, role) not in files:
                raise JbenchError(
                    f"{files[split, other].name} has no file of {role} beside it. Put both in one folder."
                )
            array = read_array(files[split, role])
            if role == "labels" and array.dtype == np.int32 and array.shape[1:] == (8,):
                array = array[:, 0]  # QMNIST's other seven columns say who wrote the digit, and where.
            arrays[f"{letter}_{split}" if len(splits) > 1 else letter] = array
    return arrays


def read_array(path: Path) -> NDArray[Any]:
    """The array in one file. Packing is told by the contents, since browsers unpack a download and keep its name."""
    try:
        with path.open("rb") as file:
            stream = _UNPACKERS.get(file.peek(2)[:2], lambda plain: plain)(file)
            magic = stream.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 4:
                raise JbenchError(f"{path.name} does not begin as an IDX file of 1 to 4 axes does. Copy it again.")
            shape = [int.from_bytes(stream.read(4), "big") for _ in range(magic[3])]
            dtype = np.dtype(_TYPES[magic[2]])
            size = math.prod(shape) * dtype.itemsize
            if not 0 < size <= MAX_BYTES:
                raise JbenchError(f"{path.name} declares {size:,} bytes. A data file has from 1 byte to 1 GiB.")
            contents = stream.read(size + 1)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise JbenchError(f"{path.name} cannot be read: {error}. Copy it again.") from error
    if len(contents) != size:
        found = "less" if len(contents) < size else "more"
        raise JbenchError(f"{path.name} declares an array of {shape}, and holds {found} than that. Copy it again.")
    return np.frombuffer(contents, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def _named_files(folder: Path) -> dict[Path, tuple[str, str, str]]:
    """Each IDX file with its data set, its split and its role."""
    named = {}
    for file in sorted(folder.iterdir()):
        # macOS leaves a hidden twin beside each file that it copies.
        if (match := _NAME.fullmatch(file.name)) and file.is_file() and not file.name.startswith("."):
            split = (match["split"] or "").lower()
            named[file] = match["set"].lower(), _SPLITS.get(split, split), match["role"].lower()
    return named or (_named_files(folder / "raw") if (folder / "raw").is_dir() else {})  # As torchvision lays it out.
