"""Folders that torch.distributed.checkpoint writes are read with their shards joined."""

import dataclasses
import io
import os
import pickle
import random
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.verify.formats.blocks import Blocks
from tests.verify.formats.test_torch_damage import damaged, mistyped
from tests.verify.formats.torch_samples import gather, listed

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GRID = torch.arange(35.0).reshape(5, 7)
STATE = {
    "model": {"w": GRID, "half": GRID.bfloat16(), "b": GRID[0], "none": GRID[:0]},
    "step": torch.tensor(3),
    "groups": [{"lr": 0.1, "betas": (0.9, 0.99), "act": "relu", "fused": None}],
}


class InQuarters(dcp.DefaultSavePlanner):
    """Cuts each matrix as four ranks would."""

    def create_local_plan(self):
        plan = super().create_local_plan()
        return dataclasses.replace(plan, items=[n for item in plan.items for n in self.cut(item)])

    def cut(self, item):
        data = item.tensor_data
        if not data or len(data.size) != 2 or 0 in data.size:
            yield item
            return
        for top, rows in (0, 2), (2, data.size[0] - 2):
            for left, columns in (0, 3), (3, data.size[1] - 3):
                at = torch.Size([top, left])
                chunk = dcp.ChunkStorageMetadata(at, torch.Size([rows, columns]))
                yield dataclasses.replace(
                    item,
                    index=dcp.metadata.MetadataIndex(item.index.fqn, at),
                    type=dcp.planner.WriteItemType.SHARD,
                    tensor_data=dataclasses.replace(data, chunk=chunk),
                )

    def resolve_data(self, item):
        if item.type is not dcp.planner.WriteItemType.SHARD:
            return super().resolve_data(item)
        (top, left), (rows, columns) = dataclasses.astuple(item.tensor_data.chunk)
        return self.state_dict[item.index.fqn][top : top + rows, left : left + columns].clone()


def save(state, folder, planner=InQuarters):
    writer = dcp.FileSystemWriter(folder, thread_count=2, sync_files=False)
    dcp.save(state, storage_writer=writer, planner=planner(), no_dist=True)
    return folder


@pytest.fixture
def folder(tmp_path):
    return save(STATE, tmp_path / "a")


def edit(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_against_other_forms(folder, tmp_path):
    torch.save(STATE, tmp_path / "a.pt")
    whole = save(STATE, tmp_path / "b", dcp.DefaultSavePlanner)
    for other in STATE, tmp_path / "a.pt", whole, whole / ".metadata":
        result = ac.diff_all(folder, other, exact=True)
        assert (result.verdict, len(result.rows)) == ("OK", 10)
    for order in "C", "F", "boxes":
        assert np.array_equal(gather(listed(folder).tensors["model.w"], order), GRID)
    assert main(["check", str(folder)]) == 0


def test_a_change_in_any_shard_or_entry(folder, tmp_path):
    for place in (0, 0), (1, 6), (4, 2), (2, 3):
        changed = GRID.clone()
        changed[place] = np.nan
        other = save(STATE | {"model": STATE["model"] | {"w": changed}}, tmp_path / str(place))
        assert [row.name for row in ac.diff_all(folder, other).rows if not row.ok] == ["model.w"]
        assert main(["check", str(other)]) == 1
    other = save(STATE | {"groups": [STATE["groups"][0] | {"act": "gelu"}]}, tmp_path / "b")
    assert ac.diff_all(folder, other).verdict == "DIFFERENT"


def test_in_a_subfolder(folder, tmp_path):
    for name in "one", "other":
        shutil.copytree(folder, tmp_path / name / "optimizer")
    result = ac.diff_all(tmp_path / "one", tmp_path / "other")
    assert (result.ok, "optimizer/step" in [row.name for row in result.rows]) == (True, True)


def test_shards_of_a_dtype_with_no_arithmetic(tmp_path):
    bits = GRID.to(torch.uint8)
    save({"w": bits.view(torch.float8_e8m0fnu)}, tmp_path)
    assert gather(listed(tmp_path).tensors["w"]).tobytes() == bits.numpy().tobytes()


def test_memory_stays_flat(tmp_path):
    save({"w": torch.ones(4096, 4096, dtype=torch.uint8)}, tmp_path)
    tracemalloc.start()
    blocks = listed(tmp_path).tensors["w"].read(Blocks((4096, 4096), "C", 1 << 19))
    ones = sum(map(np.count_nonzero, blocks))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (ones, peak < 4 << 20) == (16 << 20, True)


def chunks(metadata):
    return metadata.state_dict_metadata["model.w"].chunks


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: chunks(m).pop(), "missing or overlap"),
        (lambda m: chunks(m).append(chunks(m)[0]), "overlap"),
        (lambda m: setattr(chunks(m)[0], "sizes", torch.Size([3, 3])), "missing or overlap"),
        (lambda m: setattr(chunks(m)[0], "sizes", torch.Size([9, 3])), "outside its shape"),
        (lambda m: m.storage_data.pop(dcp.metadata.MetadataIndex("model.w", [2, 3])), "missing"),
        (lambda m: m.storage_data.pop(dcp.metadata.MetadataIndex("groups.0.lr")), "where"),
        (
            lambda m: setattr(m.state_dict_metadata["model.w"].properties, "dtype", torch.int32),
            "not what .metadata says",
        ),
    ],
)
def test_metadata_that_does_not_fit(folder, change, cause):
    edit(folder, change)
    with pytest.raises(ac.FormatError, match=cause):
        ac.diff_all(folder, STATE)


def test_files_that_are_cut_off_or_missing(folder):
    shard = folder / "__0_1.distcp"
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(ac.FormatError, match="cut off"):
        listed(folder)
    shard.unlink()
    with pytest.raises(ac.FormatError, match=r"distcp does not exist"):
        listed(folder)


@pytest.mark.parametrize("name", ["__0_0.distcp", "__1_0.distcp"])
def test_shards_that_are_not_listed(folder, name):
    more = (folder / "__0_1.distcp").read_bytes()
    with (folder / name).open("ab") as file:
        file.write(more)
    assert ac.diff_all(folder, STATE).verdict == "INCOMPLETE"
    assert ac.diff_all(folder, STATE, exclude=name).ok
    assert main(["check", str(folder)]) == 1


def test_one_file_alone_leads_to_its_folder(folder, tmp_path):
    shard = folder / "__0_0.distcp"
    for path in shard, shutil.copy(shard, tmp_path / "a.pt"):
        with pytest.raises(ac.FormatError, match="name the folder that holds its"):
            ac.diff_all(path, STATE)
    assert ac.diff_all(shard.parent, STATE).ok


def test_a_copy_without_the_hidden_file(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "b", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(ac.FormatError, match=r"without their \.metadata; copy it"):
        listed(copy)
    shutil.copy(folder / ".metadata", copy)
    assert ac.diff_all(copy, folder).ok


def test_entries_that_are_no_archives(tmp_path):
    class Raw(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return io.BytesIO(value) if isinstance(value, bytes) else value

    a, b = (save({"w": GRID, "raw": n.encode()}, tmp_path / n, Raw) for n in "ab")
    assert [ac.diff_all(a, other).verdict for other in (a, b)] == ["OK", "INCOMPLETE"]
    form = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(tmp_path / "c", serialization_format=form)
    dcp.save({"w": GRID}, storage_writer=writer, no_dist=True)
    with pytest.raises(ac.FormatError, match="default serialization_format"):
        listed(tmp_path / "c")


@pytest.mark.parametrize("rounds", [40, pytest.param(1500, marks=pytest.mark.exhaustive)])
def test_damaged_metadata_is_read_or_refused(folder, rounds):
    rng, path, refused = random.Random(0), folder / ".metadata", 0
    # Protocol 2 has no frames, so a value can be put in.
    sound = pickle.dumps(pickle.loads(path.read_bytes()), 2)
    for _ in range(rounds):
        path.write_bytes(rng.choice([damaged, mistyped])(sound, rng))
        try:
            for tensor in listed(folder).tensors.values():
                gather(tensor, limit=100)
        except ac.FormatError:
            refused += 1
    assert rounds / 4 < refused < rounds


def test_no_code_in_the_metadata_runs(folder, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    edit(folder, lambda metadata: setattr(metadata, "planner_data", Call()))
    assert ac.diff_all(folder, STATE).ok
    assert not (tmp_path / "made").exists()


RANK = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
rank, top = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{top}/store", rank=rank, world_size=2)
mesh, whole = init_device_mesh("cpu", (2,)), torch.load(f"{top}/whole.pt")
cuts = {"rows": Shard(0), "columns": Shard(1), "one": Shard(0), "both": Replicate()}
state = whole | {name: distribute_tensor(whole[name], mesh, [cut]) for name, cut in cuts.items()}
dcp.save(state, checkpoint_id=f"{top}/sharded")
dist.destroy_process_group()
"""


@pytest.mark.exhaustive
def test_dtensors_of_two_processes(tmp_path):
    whole = {"rows": GRID, "columns": -GRID, "one": GRID[:1], "both": GRID + 1, "epoch": 2}
    torch.save(whole, tmp_path / "whole.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, n, tmp_path], env=environment) for n in "01"
    ]
    assert [rank.wait(200) for rank in ranks] == [0, 0]
    assert len([*(tmp_path / "sharded").glob("*.distcp")]) == 2
    assert ac.diff_all(tmp_path / "sharded", tmp_path / "whole.pt", exact=True).ok
