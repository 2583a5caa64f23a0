"""Text and token files, as three streams of tokens that share no document."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jbench.errors import JbenchError

TEXT_SUFFIXES = (".txt", ".text", ".md")
TOKEN_SUFFIX = ".bin"
MAX_TEXT_BYTES = 1 << 30
MAX_TOKENS = 2**31 - 1  # JAX counts positions in int32. A shard of pretraining data has 100 million.
MAX_TOKEN_FILES = 64
MAX_VOCABULARY = 1 << 20
_MIN_DOCUMENTS = 10
_BLOCK = 1 << 22
_ALIGNMENT = 64  # JAX reads a mapped array in place only if it starts at a multiple of 64 bytes.
_HEADER_BYTES = 1024
# llm.c's magic numbers, each with its version and the type of its tokens.
_LLM_C = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
# A name such as `train_val` is held out, so those words come first.
_SPLITS = {
    "validation": "val|valid|validation|dev|eval(uation)?|h[eo]ld[-_]?out",
    "test": "test(ing)?",
    "train": "train(ing)?",
}

Tokens = NDArray[Any]


@dataclass(frozen=True)
class Corpus:
    """Each split as a list of streams. Tokens lie below `vocabulary`, and `notes` say what was read."""

    train: Sequence[Tokens]
    validation: Sequence[Tokens]
    test: Sequence[Tokens]
    vocabulary: int
    notes: Sequence[str]


def is_text(path: Path) -> bool:
    """Whether this is a text or token file, or a folder that holds some."""
    suffixes = (*TEXT_SUFFIXES, TOKEN_SUFFIX)
    return bool(_files(path, suffixes)) if path.is_dir() else path.suffix.lower() in suffixes


def read_corpus(path: Path) -> Corpus:
    """A text file, a token file, or a folder of either. Where a folder has both, its token files are read."""
    if not path.exists():
        raise JbenchError(f"There is no file or folder {str(path)!r}.")
    try:
        if not path.is_dir():
            return _of_token_files([path]) if path.suffix.lower() == TOKEN_SUFFIX else _of_text_files([path])
        if files := _files(path, (TOKEN_SUFFIX,)):
            return _of_token_files(files)
        if files := _files(path, TEXT_SUFFIXES):
            return _of_text_files(files)
    except OSError as error:
        raise JbenchError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    raise JbenchError(f"{path} holds no file that ends in {', '.join(TEXT_SUFFIXES)} or {TOKEN_SUFFIX}.")


def of_documents(documents: Iterable[str]) -> Corpus:
    """Documents as bytes. Of every ten, one validates and one tests, so that all splits span the whole collection."""
    texts = [text for text in map(_as_bytes, documents) if text]
    distinct = list(dict.fromkeys(texts))
    notes = []
    if len(distinct) < len(texts):
        notes.append(f"Left out {len(texts) - len(distinct):,} document(s) that repeat another.")
    parts: list[list[bytes]] = [[], [], []]
    for index, text in enumerate(distinct):
        parts[{3: 1, 7: 2}.get(index % 10, 0)].append(text)
    sizes = [sum(map(len, part)) for part in parts]
    balanced = sizes[0] >= sum(sizes) / 2 and min(sizes) >= sum(sizes) / 100
    if len(distinct) >= _MIN_DOCUMENTS and balanced:
        how = "by document ({:,}, {:,} and {:,} of them)".format(*map(len, parts))
        return _of_bytes([b"".join(part) for part in parts], how, notes)
    if len(distinct) > 1:
        notes.append(f"The {len(distinct):,} documents are too few or too unequal to split by document.")
    return _of_bytes(_cut(b"".join(distinct)), "in the order of the text", notes)


def _files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in suffixes and path.is_file())
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def _by_name(files: Sequence[Path]) -> tuple[list[Path], list[Path], list[Path]] | None:
    """The files of each split, where their names or their folders' say it: `train`, and `val` or `test`."""
    splits: dict[str | None, list[Path]] = {"train": [], "validation": [], "test": [], None: []}
    shared = os.path.commonpath([path.parent for path in files])
    for path in files:
        splits[_split_of(path.relative_to(shared))].append(path)
    # A document may be about a test, but a shard of that name is held out from the others.
    if not splits["train"] and files[0].suffix.lower() == TOKEN_SUFFIX:
        splits["train"], splits[None] = splits[None], []
    if not (splits["train"] and (splits["validation"] or splits["test"])):
        return None
    if splits[None]:
        raise JbenchError(
            f"{splits['train'][0].relative_to(shared)} and others name their split, and {splits[None][0].name} does "
            "not. Move it out of the folder, or put train, val or test in its name."
        )
    return splits["train"], splits["validation"], splits["test"]


def _split_of(path: Path) -> str | None:
    """A part of the path that is just a split's name decides, or else the first part that holds one."""
    parts = [part.lower() for part in (*path.parent.parts, path.stem)]
    for pattern, order in (("{}", parts[::-1]), ("(.*[^a-z])?({})(set|data)?([^a-z].*)?", parts)):
        for part, split in product(order, _SPLITS):
            if re.fullmatch(pattern.format(_SPLITS[split]), part):
                return split
    return None


def _cut(stream: Any) -> list[Any]:
    """The first eight tenths, the ninth and the last."""
    first, second = (_aligned(len(stream) * tenths // 10) for tenths in (8, 9))
    return [stream[:first], stream[first:second], stream[second:]]


def _halves(stream: Any) -> list[Any]:
    middle = _aligned(len(stream) // 2)
    return [stream[:middle], stream[middle:]]


def _aligned(position: int) -> int:
    return position - position % _ALIGNMENT


def _split_note(splits: Sequence[Sequence[Tokens]], how: str) -> str:
    sizes = (sum(map(len, split)) for split in splits)
    return "Split into {:,} training, {:,} validation and {:,} test tokens, {}.".format(*sizes, how)


def _of_text_files(files: Sequence[Path]) -> Corpus:
    if (size := sum(path.stat().st_size for path in files)) > MAX_TEXT_BYTES:
        raise JbenchError(
            f"The text takes {size / 2**30:.1f} GiB, and the limit is {MAX_TEXT_BYTES >> 30} GiB. "
            f"Use a part of it, or save it as tokens in a {TOKEN_SUFFIX} file, which is not loaded."
        )
    named = _by_name(files)
    if named is None:
        return of_documents(map(_read_text, files))
    train, validation, test = (b"".join(_as_bytes(_read_text(path)) for path in split) for split in named)
    held_out = [validation, test] if validation and test else _halves(validation or test)
    return _of_bytes([train, *held_out], "by the names of the files", [])


def _read_text(path: Path) -> str:
    from jbench.data.charsets import decoded  # A track whose text is no file of the user's does without it.

    if (text := decoded(path.read_bytes())) is None:
        raise JbenchError(f"{path.name} is not text, or was cut within a character. Save it as UTF-8.")
    return text


def _as_bytes(document: str) -> bytes:
    """The document with Unix line breaks and one at its end, or nothing if it is blank."""
    text = re.sub(r"\r\n?", "\n", document).strip()
    return f"{text}\n".encode() if text else b""


def _of_bytes(splits: Sequence[bytes], how: str, notes: Sequence[str]) -> Corpus:
    """Number the bytes that occur from 0, so that the model has no output for one that never does."""
    seen = np.zeros(256, bool)
    for split in splits:
        for start in range(0, len(split), _BLOCK):
            seen[np.frombuffer(split[start : start + _BLOCK], np.uint8)] = True
    vocabulary = int(seen.sum())
    numbering = (np.cumsum(seen) - seen).astype(np.uint8).tobytes()
    train, validation, test = ([np.frombuffer(split.translate(numbering), np.uint8)] for split in splits)
    read = f"Read as text: a token is a byte of UTF-8, and {vocabulary} different ones occur."
    return Corpus(train, validation, test, vocabulary, [read, *notes, _split_note((train, validation, test), how)])


def _of_token_files(files: Sequence[Path]) -> Corpus:
    if len(files) > MAX_TOKEN_FILES:
        raise JbenchError(
            f"There are {len(files):,} token files, and the limit is {MAX_TOKEN_FILES}. Name one, or link a few into "
            "a folder of their own."
        )
    mapped = {path: _mapped(path) for path in files}
    if (total := sum(map(len, mapped.values()))) > MAX_TOKENS:
        raise JbenchError(
            f"There are {total:,} tokens, and the limit is {MAX_TOKENS:,}. Use fewer files, or the start of one."
        )
    by_width = {tokens.itemsize: path.name for path, tokens in mapped.items()}
    if 1 in by_width and len(by_width) > 1:
        raise JbenchError(f"{by_width[1]} looks like uint8, and {by_width[max(by_width)]} does not. Save both alike.")
    if named := _by_name(files):
        train, validation, test = ([mapped[path] for path in split] for split in named)
        if not (validation and test):
            validation, test = map(list, zip(*map(_halves, validation or test), strict=True))
        how = "by the names of the files"
    else:
        train, validation, test = map(list, zip(*map(_cut, mapped.values()), strict=True))
        how = "in the order of each file"
    vocabulary = max(int(tokens.max()) for tokens in mapped.values()) + 1
    if vocabulary > MAX_VOCABULARY:
        raise JbenchError(f"The largest token is {vocabulary - 1:,}, and the limit is {MAX_VOCABULARY - 1:,}.")
    read = f"Read {len(files)} token file(s) of uint{8 * max(by_width)}, whose largest token is {vocabulary - 1:,}."
    return Corpus(train, validation, test, vocabulary, [read, _split_note((train, validation, test), how)])


def _mapped(path: Path) -> Tokens:
    """An llm.c shard, or bare tokens: nanoGPT's uint16, or uint8."""
    with path.open("rb") as file:
        head = file.read(1 << 20)
    size = path.stat().st_size
    if size < _HEADER_BYTES:
        raise JbenchError(f"{path.name} has {size:,} bytes, which is too few to learn from.")
    magic, version, count = np.frombuffer(head, "<i4", 3).tolist()
    if magic not in _LLM_C:
        return np.asarray(np.memmap(path, _bare_type(path, head, size), "r"))
    known_version, dtype = _LLM_C[magic]
    if version != known_version:
        raise JbenchError(f"{path.name} is an llm.c file of version {version}. Only {known_version} can be read.")
    found = (size - _HEADER_BYTES) / np.dtype(dtype).itemsize
    if found != count or not count:
        raise JbenchError(f"{path.name} has {found:,.0f} tokens, and its header says {count:,}. Write it again.")
    return np.asarray(np.memmap(path, dtype, "r", _HEADER_BYTES))


def _bare_type(path: Path, head: bytes, size: int) -> str:
    """Any bytes can be read as tokens, so refuse those that are plainly something else."""
    tokens = np.frombuffer(head, "<u2", len(head) // 2)
    low, high = tokens % 256, tokens // 256
    if head.startswith((b"PK\x03\x04", b"\x93NUMPY", b"\x1f\x8b\x08", b"\x80\x02\x8a\x0a", b"MMIDIDX")):
        found = "an archive, an index or a saved array"
    elif not tokens[8 : _HEADER_BYTES // 2].any():
        found = "a file with a header of another kind"
    elif tokens[1::2].max() <= min(tokens[::2].max() // 16, MAX_VOCABULARY >> 16):
        found = "tokens of 32 or 64 bits"
    elif not re.search(rb"[\x00-\x08\x0e-\x1f]", head):
        found = "text"
    elif _are_alike(low[low != high], high[low != high]):  # Padding is alike in both bytes, whatever its type.
        return "u1"
    elif size % 2:
        found = "a file that was cut short, as its size is odd"
    elif not low.any() or low.max() < 250 < high.max():
        found = "big-endian tokens"
    else:
        return "<u2"
    raise JbenchError(
        f"{path.name} looks like {found}. A {TOKEN_SUFFIX} file is an llm.c shard, or nanoGPT's bare uint16, which "
        "tokens.astype(numpy.uint16).tofile(path) writes. Text goes in a .txt file."
    )


def _are_alike(even: Tokens, odd: Tokens) -> bool:
    """Whether bytes are spread alike at even and odd places, and not just evenly. A uint16's two bytes never are."""
    first, second = (np.bincount(each, minlength=256) for each in (even, odd))
    return bool(np.abs(first - second).sum() < np.abs(first + second - len(even) / 128).sum() / 4)
