"""The reader of torch files."""

import os
import pickle
import sys
import zipfile

import numpy as np
import pytest

from akg_compare.formats.checkpoint import open_checkpoint
from akg_compare.formats.tensors import MappedTensor
from tests.formats.test_files import CUBE, NARROW, PLAIN, assert_holds, assert_refused


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def rewrite_zip(path, change, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, change(name, content))


@pytest.mark.parametrize("form", ["zip", "legacy", "repacked", "deflated"])
def test_torch(tmp_path, torch, form):
    cube = torch.from_numpy(CUBE)
    content = {
        "model": {name: torch.from_numpy(array) for name, array in PLAIN.items()},
        "views": [cube.permute(1, 2, 0), cube[1:, ::2], cube[0, 0].expand(2, 5)],
        "parameter": torch.nn.Parameter(cube),
        "bfloat16": cube.to(torch.bfloat16).mT,
        "step": 7,
        "note": "not a tensor",
    }
    path = tmp_path / "a.PT"
    torch.save(content, path, _use_new_zipfile_serialization=form != "legacy")
    if form in ("repacked", "deflated"):
        method = zipfile.ZIP_DEFLATED if form == "deflated" else zipfile.ZIP_STORED
        rewrite_zip(path, lambda name, content: content, method)
    arrays = {
        **{f"model.{name}": array for name, array in PLAIN.items()},
        "views.0": CUBE.transpose(1, 2, 0),
        "views.1": CUBE[1:, ::2],
        "views.2": np.broadcast_to(CUBE[0, 0], (2, 5)),
        "parameter": CUBE,
        "bfloat16": NARROW["bfloat16"].mT,
        "step": np.array(7),
    }
    assert_holds(path, arrays)
    if form == "zip":
        tensors = open_checkpoint(path)[0].tensors
        assert isinstance(tensors["views.1"], MappedTensor)


def test_bare_torch_tensors(tmp_path, torch):
    torch.save(torch.from_numpy(CUBE).to(torch.float8_e4m3fn), tmp_path / "a.pt")
    assert_holds(tmp_path / "a.pt", {None: NARROW["float8_e4m3fn"]})
    torch.save(torch.from_numpy(PLAIN["complex"]).conj(), tmp_path / "a.pt")
    assert_holds(tmp_path / "a.pt", {None: PLAIN["complex"].conj()})


def test_a_torch_file_runs_no_code(tmp_path, torch):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"w": MakesFolder()}, tmp_path / "a.pt")
    assert_refused(tmp_path / "a.pt", r"mkdir.*weights_only loader refuses")
    assert not (tmp_path / "made").exists()


def test_torch_content_that_cannot_be_compared(tmp_path, torch):
    cycle = []
    cycle.append(cycle)
    for content, cause in [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "meta tensor"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "two entries with the path 'a.b'"),
        (cycle, "contains itself"),
        ({"note": "text"}, "no tensors"),
    ]:
        torch.save(content, tmp_path / "a.pt")
        assert_refused(tmp_path / "a.pt", cause)


def test_a_torch_file_with_too_little_data(tmp_path, torch):
    path = tmp_path / "a.pt"
    torch.save({"w": torch.ones(1000)}, path)
    sound = path.read_bytes()
    path.write_bytes(sound[:-100])
    assert_refused(path, "cut off")
    path.write_bytes(sound)
    rewrite_zip(path, lambda name, content: content[:8] if name.endswith("data/0") else content)
    assert_refused(path, "cut off")


def test_a_torch_file_without_torch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "a.pt").write_bytes(pickle.dumps({}))
    assert_refused(tmp_path / "a.pt", "pip install torch")
