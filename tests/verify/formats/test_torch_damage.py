"""A lying or damaged torch file is read or refused, with no crash, hang or huge allocation."""

import argparse
import pickle
import pickletools
import random
import re
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.verify.formats.derived import DerivedTensor
from akg_compare.verify.formats.tensors import OpaqueTensor, UnreadableTensor
from akg_compare.verify.formats.torch import archive as torch_archive
from akg_compare.verify.formats.torch import inert_pickle
from tests.verify.formats.torch_samples import assert_refused, gather, listed, rewrite_zip

FLOATS = np.arange(4, dtype="<f4")
DEEP = b")" + b"\x85" * 100_000
# Each level holds the one below twice.
SHARED = b"K\x01" + b"2\x86" * 60


def spelled(value):
    return pickle.dumps(value, 1)[:-1]


def storage(count=4, kind=b"FloatStorage", key="0", view=b""):
    start = b"(" + spelled("storage") + b"ctorch\n" + kind + b"\n"
    return start + spelled(key) + spelled("cpu") + spelled(count) + view + b"tQ"


def tensor(offset=0, shape=(4,), strides=(1,), held=None):
    place = b"".join(map(spelled, (offset, shape, strides)))
    return b"ctorch._utils\n_rebuild_tensor\n(" + (held or storage()) + place + b"tR"


def array(shape, data):
    dtype = spelled(np.dtype("f4"))
    return b"cnumpy.core.numeric\n_frombuffer\n(" + data + dtype + spelled(shape) + b"U\x01CtR"


@pytest.fixture
def written(tmp_path):
    def write(opcodes, method=zipfile.ZIP_STORED):
        with zipfile.ZipFile(tmp_path / "a.pt", "w", method) as archive:
            archive.writestr("a/data.pkl", b"\x80\x02" + opcodes + b".")
            archive.writestr("a/data/0", FLOATS.tobytes())
        return tmp_path / "a.pt"

    return write


REFUSED = {
    "a long text": (b"\x8d" + struct.pack("<Q", 2**60), "runs past the end"),
    "a long bytearray": (b"\x96" + struct.pack("<Q", 2**35), "runs past the end"),
    "a long integer": (b"\x8b\xff\xff\xff\x7f", "runs past the end"),
    "a memo index": (b"Nr\xff\xff\xff\x7f", "impossible memo index"),
    "an absent memo": (b"h\x07", "never made"),
    "an empty stack": (b"\x86", "never made"),
    "an extension": (b"\x82\x01", "extension code"),
    "an outside buffer": (b"\x97", "outside the file"),
    "state for a name": (b"ctorch._utils\n_rebuild_tensor\n}b", "cannot hold"),
    "an item for a storage": (storage() + b"NNs", "cannot hold"),
    "a name of tuples": (DEEP + b"2\x93", "not text"),
    "a reference of tuples": (DEEP + b"Q", "not a storage"),
    "half a pair": (b"ccollections\nOrderedDict\n]K\x01a\x85R", "key without a value"),
    "deep tuples": (DEEP, "deeper than 64"),
    "deep objects": (b"ca\nb\n" * 5000 + tensor() + b"\x85R" * 5000, "deeper than 64"),
    "shared tuples": (SHARED, "entries"),
    "shared tensors": (b"ca\nb\n" + tensor() + b"2\x86" * 60 + b"R", "entries"),
    "long names": (b"}" + spelled("x" * 2**20) + spelled([0] * 200) + b"s", "characters in all"),
    "many opcodes": (b"N0" * 200_000, "opcodes"),
    "a large storage": (tensor(held=storage(2**40)), "does not have its"),
    "two sizes": (storage() + storage(5), "two sizes"),
    "an absent storage": (storage(key="1"), "lacks the record 'data/1'"),
    "an unknown storage": (storage(kind=b"OddStorage"), "unknown type"),
    "no storage": (tensor(held=b"N"), "has no storage"),
    "a large shape": (tensor(shape=(5,)), "larger than its data"),
    "a large offset": (tensor(offset=1), "larger than its data"),
    "a large stride": (tensor(strides=(2**62,)), "larger than its data"),
    "a negative offset": (tensor(offset=-1), "impossible"),
    "a negative stride": (tensor(offset=3, strides=(-1,)), "impossible"),
    "too few strides": (tensor(shape=(2, 2)), "do not fit"),
    "a huge empty shape": (tensor(shape=(0, 2**62), strides=(1, 1)), "impossible shape"),
    "many axes": (tensor(shape=(1,) * 65, strides=(1,) * 65), "65 axes"),
    "a large array": (array((2**40,), b"C\x04abcd"), "has 4 bytes"),
    "an array of tuples": (array((1,), DEEP), "has no bytes"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_pickle_that_lies(written, monkeypatch, name):
    monkeypatch.setattr(inert_pickle, "MAX_STEPS", 120_000)
    opcodes, cause = REFUSED[name]
    assert_refused(written(opcodes), cause)


@pytest.mark.parametrize("key", [DEEP, SHARED], ids=["deep", "shared"])
def test_keys_and_members_are_never_hashed(written, key):
    path = written(b"}(" + key + tensor() + b"U\x01s(" + key + b"\x91u")
    assert (list(listed(path).tensors), list(listed(path).unread)) == (["#0"], ["#0.key", "s"])


def test_a_stride_that_is_never_taken(written):
    path = written(tensor(shape=(1, 4), strides=(2**62, 1)))
    assert gather(listed(path).tensors[None]).tolist() == [FLOATS.tolist()]


def test_a_compressed_pickle_is_refused_before_it_is_inflated(written, monkeypatch):
    monkeypatch.setattr(torch_archive, "MAX_INFLATED_PICKLE", 1 << 20)
    path = written(bytes(8 << 20), zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    assert_refused(path, "compressed data.pkl of over")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


def test_a_file_from_python_2(tmp_path):
    """Its text is bytes, an OrderedDict is a list of pairs, and a storage may be a view."""
    view = tensor(shape=(2,), held=storage(view=spelled(("1", 1, 2))))
    pairs = b"](U\x02\xc3\xa9" + view + b"e](U\x01n" + array((1,), b"U\x04\0\0\x80\x3f") + b"e"
    content = b"\x80\x02ccollections\nOrderedDict\n](" + pairs + b"e\x85R."
    head = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
    tail = pickle.dumps(["0"], 2) + struct.pack("<q", 4) + FLOATS.tobytes()
    (tmp_path / "a.pt").write_bytes(head + content + tail)
    tensors = listed(tmp_path / "a.pt").tensors
    assert {name: gather(each).tolist() for name, each in tensors.items()} == {
        "é": [1, 2],
        "n": [1],
    }


def sound_files(folder):
    """Return the bytes of files that hold a little of everything."""
    torch = pytest.importorskip("torch")
    from torch.utils.serialization import config

    matrix = torch.arange(6.0).reshape(2, 3)
    content = {
        "model": torch.nn.Linear(1, 1),
        "views": [matrix.T, matrix[1], matrix.to(torch.float8_e8m0fnu).T, matrix.cfloat().conj()],
        "sparse": matrix.to_sparse(),
        "q": torch.quantize_per_channel(matrix, torch.ones(2), torch.arange(2), 0, torch.qint8),
        "args": argparse.Namespace(array=FLOATS, seen={1}),
        "best": (np.float32(1), 2**100, 1j),
    }
    files, path = [], folder / "sound.pt"
    for protocol, form in [(1, "legacy"), (2, "zip"), (5, "legacy"), (4, "deflated")]:
        is_zip = form != "legacy"
        with config.patch("save.compute_crc32", form != "zip"):
            torch.save(
                content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip
            )
        if form == "deflated":
            rewrite_zip(path, method=zipfile.ZIP_DEFLATED)
        files.append(path.read_bytes())
    return files


def damaged(sound, rng):
    content = bytearray(sound)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, other = rng.randrange(len(content)), rng.randrange(len(content))
        match rng.randrange(5):
            case 0:
                content[at] = rng.randrange(256)
            case 1:
                content[at] ^= 1 << rng.randrange(8)
            case 2:
                content[at] = content[other]
            case 3:
                content[at : at + 4] = content[other : other + 4]
            case 4:  # Swaps one remembered value or small number for another.
                at = content.find(rng.choice([b"h", b"K"]), at, -1)
                content[at + 1] = rng.randrange(120)
    return content


def mistyped(sound, rng):
    """Put another value in the place of one. The pickle still parses, so later checks are met."""
    ends = [at for opcode, _, at in pickletools.genops(sound) if opcode.name.endswith("PUT")]
    ends += [at + 2 for opcode, _, at in pickletools.genops(sound) if opcode.name == "BININT1"]
    at = rng.choice(ends)
    values = None, -1, 2**70, 0.5, "", (), (0,), (2**40, 0), [], [[]], {}, {1: 2}
    others = [re.sub(b"q.", b"", spelled(value)) for value in values]
    other = rng.choice([rng.choice(others), b"h" + bytes([rng.randrange(200)])])
    return sound[:at] + b"0" + other + sound[at:]


def fuzz(folder, seed, rounds):
    rng, files, path, refused = random.Random(seed), sound_files(folder), folder / "a.pt", 0
    for _ in range(rounds):
        if rng.random() < 0.7:
            path.write_bytes(damaged(rng.choice(files), rng))
        else:
            path.write_bytes(files[-1])
            rewrite_zip(path, lambda name, n: mistyped(n, rng) if name == "data.pkl" else n)
        try:
            for each in listed(path).tensors.values():
                # A computed tensor would compile a kernel for each layout.
                for part in each.operands if isinstance(each, DerivedTensor) else [each]:
                    if not isinstance(part, UnreadableTensor):
                        (part.data if isinstance(part, OpaqueTensor) else part).whole().tobytes()
        except ac.FormatError:
            refused += 1
    return refused


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damage_anywhere_is_read_or_refused(tmp_path):
    assert 40 < fuzz(tmp_path, seed=0, rounds=120) < 110
