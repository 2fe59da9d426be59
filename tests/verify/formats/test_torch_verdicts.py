"""Whatever differs between two torch files, or is damaged in one, keeps the verdict from OK."""

import argparse
import ast
import collections
import io
import pathlib
import pickle
import random
import zipfile

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.verify.formats import checksums
from tests.verify.formats.test_torch_files import Average, Colour, Linked, Pair
from tests.verify.formats.torch_samples import assert_refused, listed

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
W = torch.arange(6.0)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verdict(actual, expected, **options):
    torch.save(actual, "a.pt")
    torch.save(expected, "b.pt", pickle_protocol=4)
    return ac.diff_all("a.pt", "b.pt", **options).verdict


def noted(value, note):
    value.note = note
    return value


def ring(first, second):
    head = Linked(value=first)
    head.next = Linked(head, value=second)
    return head


COMPARED = [
    ("relu", "gelu"),
    (None, "None"),
    (None, 0),
    (bytes(255), bytes(254) + b"\1"),
    (bytes(255), bytes(256)),
    (torch.float16, torch.bfloat16),
    (np.dtype("f4"), np.dtype("f2")),
    (torch.device("cuda:0"), torch.device("cuda:1")),
    (pathlib.Path("/a/b"), pathlib.Path("/a/c")),
    ({"a", "b"}, {"a", "c"}),
    (Colour.RED, Colour),
    (torch.nn.ReLU, torch.nn.GELU),
    (Pair(1, 2), Pair(1, 3)),
    (argparse.Namespace(rate=0.1), argparse.Namespace(rate=0.2)),
    ({Pair(1, 2): 0}, {Pair(1, 3): 0}),
    (Average(0.9, W), Average(0.9, W + 1)),
]
HASHED = [
    (Average(0.9, [0.5] * 5000), Average(0.9, [0.5] * 4999 + [0.25])),
    (Average(0.9, bytes(255)), Average(0.9, b"\1" * 255)),
    (Average(0.9, W), Average(0.99, W)),
    (Average(1, {"a", "b"}), Average(1, {"a", "c"})),
    (collections.deque([1.0], 5), collections.deque([2.0], 5)),
    (np.array(["a"]), np.array(["b"])),
    (ring(1, 2), ring(1, 3)),
    (noted(collections.OrderedDict(), 1), noted(collections.OrderedDict(), 2)),
    (noted(W.clone(), "a"), noted(W.clone(), "b")),
    (torch.nn.Sequential(torch.nn.ReLU()), torch.nn.Sequential(torch.nn.GELU())),
]


@pytest.mark.parametrize("case", range(len(COMPARED + HASHED)))
def test_what_lies_beside_the_tensors(case):
    one, other = ({"w": W, "x": each} for each in (COMPARED + HASHED)[case])
    assert verdict(one, one) == "OK"
    assert verdict(one, other) == ("DIFFERENT" if case < len(COMPARED) else "INCOMPLETE")
    assert ac.diff_all("a.pt", "b.pt", exclude="x*").ok


def test_a_digest_ignores_sharing_storage_keys_and_rounding():
    row = [1.5, "text"]
    one = {"w": W, "x": Average([row, row], W)}
    other = {"x": Average([row, [*row]], W + 1e-7), "w": W.clone()}
    assert verdict(one, other) == "OK"
    assert verdict({"state": one}, other, strip_prefix="state.") == "OK"


def test_only_a_state_dict_excuses_a_module():
    model = torch.nn.Linear(2, 2)
    assert verdict({"model": model}, {"model": model.state_dict()}) == "OK"
    assert verdict({"w": W, "act": torch.nn.ReLU()}, {"w": W}) == "INCOMPLETE"


def test_a_file_against_what_was_saved():
    plain = "relu", None, b"\xff", torch.int8, torch.device("cuda:1"), pathlib.Path("/a/b")
    content = {"w": W, "x": [*plain, np.dtype("f4"), torch.strided]}
    content["y"] = [Colour.RED, Colour, {"a", "b", 3}, frozenset(), slice(1, 2)]
    torch.save(content, "a.pt")
    assert ac.diff_all("a.pt", content).ok


def test_torchscript_code_is_not_passed_over():
    for name, last in ("a.pt", torch.nn.ReLU()), ("b.pt", torch.nn.Tanh()):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), last)
        torch.jit.trace(model, torch.ones(2)).save(name)
    assert "(code)" in ac.diff_all("a.pt", "b.pt").uncompared
    assert ac.diff_all("a.pt", "b.pt", exclude="(*)").ok
    assert ac.diff_all("a.pt", "a.pt").ok
    assert ac.diff_all("a.pt", model.state_dict()).ok


def test_the_hint_for_text_that_differs():
    torch.save({"w": W, "Best{'k': [1]}": {"dirpath": "/runs/a"}, "note": None}, "a.pt")
    torch.save({"w": W, "Best{'k': [1]}": {"dirpath": "/runs/b"}}, "b.pt")
    (hint,) = ac.diff_all("a.pt", "b.pt").hints
    assert ac.diff_all("a.pt", "b.pt", exclude=ast.literal_eval(hint.split("exclude=")[1])).ok


def test_two_traces_of_one_model_agree():
    class Chain(torch.nn.Sequential):
        def forward(self, x):
            return self[1 - self.first](self[self.first](x))

    for name, first, slope in ("a.pt", 0, 0.1), ("b.pt", 0, 0.1), ("c.pt", 1, 0.1), ("d.pt", 0, 1):
        torch.manual_seed(0)
        model = Chain(torch.nn.Linear(2, 2), torch.nn.LeakyReLU(slope))
        model.first = first
        torch.jit.trace(model, torch.full([2], float(ord(name[0])))).save(name)
    torch.jit.load("a.pt").save("again.pt")
    assert ac.diff_all("a.pt", "b.pt").ok
    assert ac.diff_all("a.pt", "again.pt").ok
    for other in "c.pt", "d.pt":
        assert [*ac.diff_all("a.pt", other).uncompared] == ["(code)"]


def test_check_passes_a_whole_module_unless_a_number_in_it_is_bad():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    torch.jit.trace(model, torch.ones(2)).save("a.pt")
    assert main(["check", "a.pt"]) == 0
    for gain, status in (1.0, 0), (np.nan, 1), (np.float32("inf"), 1), (np.float64("nan"), 1):
        model[0].gains = [np.float32(2), gain]
        torch.save(model, "a.pt")
        assert main(["check", "a.pt"]) == status


def saved(content, **options):
    torch.save(content, stream := io.BytesIO(), **options)
    return stream.getvalue()


def test_bytes_outside_what_was_saved():
    archive, legacy = saved({"w": W}), saved({"w": W}, _use_new_zipfile_serialization=False)
    for content, cause in [
        (archive + archive, "several archives in a row.*name the folder"),
        (archive + b"tail", "4 bytes after"),
        (archive + legacy, "bytes after"),
        (b"head" + archive, "neither a zip"),
        (legacy + pickle.dumps(1), "bytes after.*a file of its own"),
        (pickle.dumps(W) * 2, "bytes after"),
    ]:
        pathlib.Path("a.pt").write_bytes(content)
        assert_refused(pathlib.Path("a.pt"), cause)


@pytest.mark.parametrize("record", ["a/data/7", "a/extra/notes", "other/data.pkl"])
def test_a_record_that_nothing_names(record, capsys):
    torch.save({"w": W}, "a.pt")
    with zipfile.ZipFile("a.pt", "a") as archive:
        archive.writestr(record, b"more")
    result = ac.diff_all("a.pt", {"w": W})
    assert result.verdict == "INCOMPLETE"
    assert ac.diff_all("a.pt", "a.pt").ok
    assert ac.diff_all("a.pt", {"w": W}, exclude=[*result.uncompared]).ok
    assert main(["check", "a.pt"]) == 1
    assert "--exclude lets them pass" in capsys.readouterr().out
    assert main(["check", "a.pt", "--exclude", *result.uncompared]) == 0


@pytest.mark.parametrize("size", [10, 3000, 4096, 20_000])
def test_a_bad_checksum(size, monkeypatch, capsys):
    monkeypatch.setattr(checksums, "_PIECE", 4096)
    monkeypatch.setattr(checksums, "_shift", checksums._shift.__wrapped__)
    data = random.Random(size).randbytes(size)
    torch.save({"w": torch.tensor([*data], dtype=torch.uint8), "v": W}, "a.pt")
    assert ac.open_tensors("a.pt")["w"].tobytes() == data
    content = bytearray(pathlib.Path("a.pt").read_bytes())
    content[content.index(data) + size // 2] ^= 1
    pathlib.Path("a.pt").write_bytes(content)
    for command in ["check", "a.pt"], ["diff", "a.pt", "a.pt"]:
        assert main(command) == 2
        assert "'w' fails its CRC-32" in capsys.readouterr().err
        assert main([*command, "--exclude", "w"]) == 0
    with pytest.raises(ac.FormatError, match="CRC"):
        ac.open_tensors("a.pt")["w"]


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_check_never_passes_a_narrow_float_that_is_all_nan(dtype, capsys):
    torch.save({"w": W, "q": torch.full([4], np.nan).to(getattr(torch, dtype))}, "a.pt")
    assert main(["check", "a.pt"]) == 1
    assert ("FAILED" if "fnuz" in dtype else "INCOMPLETE") in capsys.readouterr().out
    assert main(["check", "a.pt", "--exclude", "q"]) == 0


def test_check_passes_what_holds_no_floats():
    torch.save({"w": W, "rng": 2**100, "blob": bytes(300), "act": "relu"}, "a.pt")
    assert main(["check", "a.pt"]) == 0


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_plain_pickle(protocol, tmp_path):
    content = {"w": W, "view": W[1::2], "half": W.bfloat16(), "array": W.numpy(), "act": "relu"}
    pathlib.Path("a.pkl").write_bytes(pickle.dumps(content, protocol))
    assert ac.diff_all("a.pkl", content, exact=True).ok
    assert ac.diff_all(tmp_path, content, exact=True).ok
    assert not ac.diff_all("a.pkl", content | {"view": W[::2]}).ok
    assert listed(tmp_path / "a.pkl").texts == {"act": "relu"}


def test_a_joblib_file():
    pathlib.Path("a.pkl").write_bytes(b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81.")
    assert_refused(pathlib.Path("a.pkl"), "joblib file.*pickle.dump")
