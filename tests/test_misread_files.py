"""Token files and IDX files that look like others."""

import gzip
import lzma
import struct
from pathlib import Path

import numpy as np
import pytest

import jbench as jb
from jbench.data import idx
from jbench.data.corpus import read_corpus


def saved(name, contents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(contents)
    return Path(name)


def zipf(vocabulary, count=20_001, seed=0):
    rng, weights = np.random.default_rng(seed), 1 / np.arange(1, vocabulary + 1)
    return rng.choice(rng.permutation(vocabulary), count, p=weights / weights.sum())


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("train/shard_0.bin", "val/shard_0.bin"),
        ("a/train_shards/0.bin", "a/Test_shards/deep/0.bin"),
        ("train_data/x_train_0.bin", "train_data/x_val_0.bin"),
        ("train.bin", "eval.bin"),
        ("trainset.bin", "valset.bin"),
        ("shard_1.bin", "shard_val_0.bin"),
        ("train/test cricket.txt", "test/train times.txt"),
    ],
)
def test_nothing_that_is_named_as_held_out_is_trained_on(train, held_out):
    for name, low in ((train, 97), (held_out, 110)):
        tokens = np.random.default_rng(0).integers(low, low + 10, 2000)
        saved(f"test/{name}", tokens.astype("<u2" if name.endswith("bin") else "u1").tobytes())
    read = read_corpus(Path("test"))
    learned, held = np.concatenate(read.train), np.concatenate([*read.validation, *read.test])
    assert len(learned) >= 2000 and learned.max() < held.max() - 9
    assert len(np.intersect1d(learned, held)) <= train.endswith("txt")  # Both texts end in a line break.


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [*((size, "u1") for size in (2, 4, 65, 256)), *((size, "<u2") for size in (2, 65, 256, 300, 4096, 50257, 65536))],
)
def test_the_width_of_bare_tokens_is_found(vocabulary, dtype):
    for seed in range(5):
        tokens = zipf(vocabulary, seed=seed)
        for each in (tokens, np.where(np.arange(len(tokens)) % 100 < 80, 0, tokens)):  # Plain, and mostly padding.
            read = read_corpus(saved(f"{seed}{each is tokens}.bin", each.astype(dtype).tobytes()))
            np.testing.assert_array_equal(np.concatenate([*read.train, *read.validation, *read.test]), each)


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "cause"),
    [(4, "<u4", "32 or 64"), (500_000, "<i4", "32 or 64"), (65, ">u2", "big-endian"), (50257, ">u2", "big-endian")],
)
def test_tokens_of_another_type_are_refused(vocabulary, dtype, cause):
    with pytest.raises(jb.JbenchError, match=cause):
        read_corpus(saved("a.bin", zipf(vocabulary).astype(dtype).tobytes()))


def test_files_of_two_widths_are_refused():
    saved("a/train.bin", zipf(65).astype("<u2").tobytes())
    saved("a/val.bin", zipf(65).astype("u1").tobytes())
    with pytest.raises(jb.JbenchError, match=r"val\.bin looks like uint8"):
        read_corpus(Path("a"))


def idx_file(name, array):
    code = {"uint8": 0x08, "int32": 0x0C}[array.dtype.name]
    contents = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()
    return saved(name, {"gz": gzip.compress, "xz": lzma.compress}.get(name[-2:], bytes)(contents))


IMAGES = np.random.default_rng(0).integers(0, 256, (260, 8, 8), np.uint8)
DIGITS = (np.arange(260) % 10).astype(np.uint8)
QMNIST = np.column_stack([DIGITS, np.random.default_rng(0).integers(0, 9999, (260, 7))]).astype(">i4")


@pytest.mark.parametrize(
    ("images", "labels", "values", "classes"),
    [
        ("qmnist-{}-images-idx3-ubyte.gz", "qmnist-{}-labels-idx2-int.gz", QMNIST, 10),
        ("xnist-images-idx3-ubyte.xz", "xnist-labels-idx2-int.xz", QMNIST, 10),
        ("emnist-letters-{}-images-idx3-ubyte", "emnist-letters-{}-labels-idx1-ubyte", np.uint8(range(1, 27)), 26),
        ("raw/{}-images-idx3-ubyte.gz", "raw/{}-labels-idx1-ubyte.gz", DIGITS, 10),
    ],
    ids=["QMNIST", "NIST", "EMNIST", "torchvision"],
)
def test_the_relatives_of_mnist_are_classes(images, labels, values, classes):
    values = values if len(values) == 260 else np.tile(values, 10)
    saved("set/emnist-letters-mapping.txt", b"1 65 97\n")
    for split in ("train", "test"):
        idx_file(f"set/{images.format(split)}", IMAGES)
        idx_file(f"set/{labels.format(split)}", values)
    for name, array in idx.read_arrays(Path("set")).items():
        np.testing.assert_array_equal(array, IMAGES if name[0] == "x" else values.reshape(260, -1)[:, 0])
    track = jb.data_track("set")
    assert track.model.outputs == classes and track.loss is jb.losses.cross_entropy
