"""Files that torch writes are read as `torch.load` reads them, and nothing in them runs."""

import argparse
import collections
import dataclasses
import enum
import json
import os
import pathlib
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.formats.tensors import MappedTensor, OpaqueTensor
from tests.verify.formats.torch_samples import assert_refused, gather, listed, rewrite_zip

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

CUBE = torch.arange(60, dtype=torch.float32).reshape(3, 4, 5)
PROTOCOLS = [1, 2, 3, 4, 5]
Pair = collections.namedtuple("Pair", "count tensor")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Average:
    decay: float
    shadow: object


@dataclasses.dataclass(slots=True)
class Slotted:
    tensor: object


class Settings(dict):
    pass


class Mirror(dict):
    """Like EasyDict, it has each item as an attribute too."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Steps(list):
    pass


class Linked:
    """Like a node of OmegaConf, it knows its parent."""

    def __init__(self, parent=None, **attributes):
        vars(self).update(parent=parent, **attributes)


class Marked(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Like a DTensor, it has no data but that of its attributes."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *args, **options):
        raise NotImplementedError


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.rand(2))
        self.register_buffer("cache", torch.rand(2), persistent=False)
        self.table = torch.rand(3)
        self.gain = torch.nn.Parameter(torch.rand(1))
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2, False), torch.nn.BatchNorm1d(2))
        self.again = self.layers[0]
        self.rnn = torch.nn.LSTM(2, 2)
        self.layers[0].owner = [self]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pth.tar"


def as_numpy(value):
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        return array.astype(array.dtype.newbyteorder("="))
    value = (value.dequantize() if value.is_quantized else value).detach()
    value = value.resolve_conj().resolve_neg()
    if narrow := getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None):
        return value.float().numpy().astype(narrow)
    return value.numpy()


def kinds_in(path):
    return {name: entry.kind for name, entry in listed(path).unread.items()}


def assert_holds(path, wanted, orders=("C", "F", "boxes")):
    tensors = listed(path).tensors
    assert list(tensors) == list(wanted)
    for name, value in wanted.items():
        array = as_numpy(value)
        for read in (*(gather(tensors[name], n) for n in orders), as_numpy(tensors[name].whole())):
            assert (read.dtype, read.shape) == (array.dtype, array.shape), name
            assert read.tobytes() == array.tobytes(), name


def assert_reads_as_torch_does(path, **options):
    with path.open("rb") as file:
        assert_holds(path, torch.load(file, weights_only=False), **options)


def weights():
    kinds = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64 complex64 complex128"
    return {
        **{name: CUBE[0, :2].to(getattr(torch, name)) for name in kinds.split()},
        "permuted": CUBE.permute(1, 2, 0),
        "sliced": CUBE[1:, ::2],
        "expanded": CUBE[0, 0].expand(2, 5),
        "empty": CUBE[3:],
        "scalar": CUBE[2, 3, 4],
        "parameter": torch.nn.Parameter(CUBE),
        "poids é": CUBE.to(torch.bfloat16).mT,
        "step": 7,
    }


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_every_protocol_in_both_formats(path, protocol, is_zip):
    content = weights() | {"tied": CUBE.detach(), "rate": 0.5, "done": True, "z": 1 + 2j}
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_reads_as_torch_does(path)
    tensors = listed(path).tensors
    assert isinstance(tensors["tied"], MappedTensor)
    assert tensors["tied"] == tensors["parameter"]
    assert tensors["uint8"] != tensors["int8"]


@pytest.mark.parametrize("form", ["repacked", "deflated", "zip64", "no checksums"])
def test_other_archives(path, form, monkeypatch):
    from torch.utils.serialization import config

    with config.patch("save.compute_crc32", form != "no checksums"):
        torch.save(weights(), path)
    if form == "zip64":
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    if form != "no checksums":
        rewrite_zip(path, method=zipfile.ZIP_DEFLATED if form == "deflated" else zipfile.ZIP_STORED)
    assert (b"PK\x06\x06" in path.read_bytes()) == (form in ("zip64", "no checksums"))
    assert_reads_as_torch_does(path)


def test_a_big_endian_archive(path):
    kinds = torch.float32, torch.bfloat16, torch.complex64, torch.uint8
    content = {str(kind): CUBE.to(kind).mT for kind in kinds}
    torch.save(content, path)
    widths = {"data/0": 4, "data/1": 2, "data/2": 4}

    def swap(name, data):
        swapped = np.frombuffer(data, f"u{widths.get(name, 1)}").byteswap().tobytes()
        return b"big" if name == "byteorder" else swapped

    rewrite_zip(path, swap)
    assert_holds(path, content)
    assert_reads_as_torch_does(path)


def test_a_compressed_tensor_is_never_held_whole(path):
    torch.save(torch.ones(4096, 4096, dtype=torch.uint8), path)
    rewrite_zip(path, method=zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    blocks = listed(path).tensors[None].read(Blocks((4096, 4096), "F", 1 << 20))
    ones = sum(map(np.count_nonzero, blocks))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ones == 16 << 20
    assert peak < 4 << 20


def test_dtypes_without_a_storage_class(path):
    kinds = "float8_e4m3fn", "float8_e5m2", "uint16", "uint32", "uint64"
    torch.save({name: CUBE.to(getattr(torch, name))[1:].mT for name in kinds}, path)
    assert_reads_as_torch_does(path)


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float4_e2m1fn_x2", "bits16", "complex32"])
def test_dtypes_with_no_arithmetic_give_their_bytes(path, name):
    kind = getattr(torch, name)
    bits = CUBE.to(getattr(torch, f"int{8 * kind.itemsize}"))
    views = {"whole": bits, "later": bits[1:], "turned": bits[1:].mT, "none": bits[:0]}
    torch.save({key: view.view(kind) for key, view in views.items()}, path)
    for key, tensor in listed(path).tensors.items():
        assert isinstance(tensor, OpaqueTensor)
        *outer, last = views[key].shape
        shape = (*outer, last * (2 if name.endswith("_x2") else 1))
        assert (tensor.stored_dtype, tensor.shape) == (name.removesuffix("_x2"), shape)
        assert gather(tensor).tobytes() == views[key].numpy().tobytes()


def test_conjugate_and_negative_views(path):
    numbers = torch.complex(CUBE, CUBE + 1).flatten()[:14]
    torch.save({"conj": numbers.conj(), "neg": CUBE.flatten()[:14]._neg_view()}, path)
    assert_reads_as_torch_does(path, orders=[])


def test_quantised_tensors_give_their_values(path):
    matrix, scales = CUBE.reshape(6, 10) / 7, torch.linspace(0.1, 0.3, 6, dtype=torch.float64)
    content = {
        "tensor": torch.quantize_per_tensor(matrix, 0.07, 3, torch.qint8),
        "channel": torch.quantize_per_channel(matrix, scales, torch.arange(6), 0, torch.qint8),
    }
    torch.save(content, path)
    assert_reads_as_torch_does(path, orders=[])
    tensor = listed(path).tensors["channel"]
    assert tensor.stored_dtype == "qint8"
    assert np.array_equal(gather(tensor, limit=20), content["channel"].dequantize())


def test_sparse_and_nested_tensors_give_their_parts(path):
    coo, csc = CUBE[0].to_sparse(), CUBE[0].to_sparse_csc()
    nested = torch.nested.nested_tensor([CUBE[0, 0], CUBE[0, 1, :2]])
    torch.save({"coo": coo, "csc": csc, "nested": nested}, path)
    wanted = {"coo.indices": coo.indices(), "coo.values": coo.values(), "coo.shape": [4, 5]}
    wanted |= {f"csc.{n}": getattr(csc, n)() for n in ("ccol_indices", "row_indices", "values")}
    wanted |= {"csc.shape": [4, 5], "nested.values": torch.arange(7.0), "nested.sizes": [[5], [2]]}
    assert_holds(path, wanted | {"nested.strides": [[1], [1]], "nested.offsets": [0, 5]})


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_numpy_arrays_and_scalars(path, protocol):
    cube = CUBE.numpy()
    content = {
        "c": cube,
        "fortran": np.asfortranarray(cube),
        "permuted": cube.transpose(1, 0, 2),
        "big": cube.astype(">i2"),
        "narrow": cube.astype(ml_dtypes.bfloat16),
        "mask": cube > 9,
        "empty": cube[:0],
        "best": np.float64(0.25),
        "count": np.uint8(200),
    }
    others = {"text": np.array(["a"]), "objects": np.array([None, {}]), "word": np.str_("a")}
    torch.save(content | others, path, pickle_protocol=protocol)
    assert_holds(path, content)
    kinds = {"text": "numpy.ndarray", "objects": "numpy.ndarray"}
    assert kinds_in(path) == kinds
    assert ac.diff_all({"word": "a"}, path, include="word").ok


@pytest.mark.parametrize("protocol", [2, 5])
def test_arrays_in_other_classes(path, protocol):
    jnp = pytest.importorskip("jax.numpy")
    cube = CUBE.numpy()
    state = cube.__reduce__()[2]
    content = {
        "jax": jnp.asarray(cube),
        "masked": np.ma.masked_less(np.asfortranarray(cube), 9),
        "held": Average(0.9, state),
        "longer": Average(0.9, (*state, cube + 1)),
    }
    torch.save(content, path, pickle_protocol=protocol)
    wanted = {"jax": cube, "masked.data": cube, "masked.mask": cube < 9, "held.shadow": cube}
    assert_holds(path, wanted | {"longer.shadow.0": cube, "longer.shadow.1": cube + 1}, orders=[])
    assert kinds_in(path).keys() == {"held", "longer"}


@pytest.mark.parametrize("protocol", [2, 5])
def test_records_and_long_bytes_are_compared_by_their_bytes(path, protocol):
    fields = [("a", "f4", (2,)), ("b", [("c", "i2")])]
    arrays = {
        "record": np.array([([1, 2], (3,))], fields).view(np.recarray),
        "time": np.array([5], "M8[s]"),
        "int4": np.array([1, 2], ml_dtypes.int4),
    }
    payload = bytes(range(256))
    torch.save(arrays | {"held": Average(0.9, payload)}, path, pickle_protocol=protocol)
    tensors = listed(path).tensors
    wanted = {name: array.tobytes() for name, array in arrays.items()} | {"held.shadow": payload}
    assert {name: gather(each).tobytes() for name, each in tensors.items()} == wanted
    dtypes = [str(np.dtype(fields)), "datetime64[s]", "int4", "bytes"]
    assert [each.stored_dtype for each in tensors.values()] == dtypes


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_training_checkpoint(path, protocol):
    model = torch.nn.Linear(2, 1)
    config = Linked(rate=0.1)
    config.children = [Linked(config, depth=depth) for depth in range(3)]
    np_state = np.random.RandomState(0).get_state()
    content = {
        "args": argparse.Namespace(rate=0.1, name="run"),
        "model": model.state_dict(),
        "rng": np_state,
        "config": config,
        "out": pathlib.PurePosixPath("runs"),
        "colour": Colour.RED,
        "seen": {1, 2},
        "kind": Average,
        "blob": b"\xff",
        "settings": ["text", None, torch.float16, torch.device("cpu")],
        "milestones": collections.Counter([30, 30]),
        "losses": collections.defaultdict(list, train=[0.5]),
        "hparams": Settings(width=3),
        "steps": Steps([4]),
        "keys": {(1, "a"): 1, torch.int8: 2, Colour.RED: 3, None: 4},
        "shape": torch.Size([6]),
    }
    torch.save(content, path, pickle_protocol=protocol)
    wanted = {"args.rate": 0.1}
    wanted |= {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    wanted |= {f"rng.{index}": np_state[index] for index in range(1, 5)}
    wanted |= {"milestones.30": 2, "losses.train.0": 0.5, "hparams.width": 3, "steps.0": 4}
    wanted |= {"keys.(1, 'a')": 1, "keys.torch.int8": 2, "keys.#2": 3, "keys.None": 4}
    assert_holds(path, wanted | {"shape.0": 6}, orders=[])
    assert kinds_in(path) == {"config": f"{__name__}.Linked"}
    assert not listed(path).passed_over
    assert listed(path).texts == {
        "args.name": "run",
        "rng.0": "MT19937",
        "out": "runs",
        "colour": f"{__name__}.Colour(1)",
        "keys.#2.key": f"{__name__}.Colour(1)",
        "seen": "{1, 2}",
        "kind": f"{__name__}.Average",
        "blob": b"\xff",
        "settings.0": "text",
        "settings.1": None,
        "settings.2": "torch.float16",
        "settings.3": "cpu",
    }


def test_the_state_of_a_numpy_generator_is_compared_by_its_bytes(path):
    state = np.random.default_rng(0).bit_generator.state
    torch.save(state, path)
    data = gather(listed(path).tensors["state.inc"]).tobytes()
    assert int.from_bytes(data, "little") == state["state"]["inc"] > 2**64


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tensors_inside_objects(path, protocol):
    one, two, three, four = (torch.full([2], float(number)) for number in range(4))
    shared = {"w": one}
    marked = two.as_subclass(Marked)
    marked.scale = three.clone()
    content = {
        "ema": Average(0.9, [one, shared, shared]),
        "array": Average(0.9, CUBE.numpy()),
        "pair": Pair(3, two),
        "mirror": Mirror(w=one, n=1),
        "queue": collections.deque([one], 5),
        "set": {two},
        "objects": np.array([None, {"w": one}]),
        "marked": marked,
        "wrapper": Wrapper(three),
        "storage": torch.tensor([1, 2], dtype=torch.uint8).untyped_storage(),
        "by_tensor": {four: one},
    }
    wanted = {"ema.shadow.0": one, "ema.shadow.1.w": one, "ema.shadow.2.w": one}
    wanted |= {"array.shadow": CUBE, "pair.1": two, "mirror.w": one, "mirror.n": 1}
    wanted |= {"queue.0": one, "set.0": two, "objects.4.1.w": one, "marked": two}
    wanted |= {"wrapper.inner": three, "storage": np.uint8([1, 2]), "by_tensor.#0": one}
    if protocol > 1:
        content["slots"], wanted["slots.tensor"] = Slotted(one), one
    torch.save(content, path, pickle_protocol=protocol)
    assert_holds(path, wanted | {"by_tensor.#0.key": four, "marked.scale": three}, orders=[])
    assert kinds_in(path)["wrapper"] == f"{__name__}.Wrapper"


def test_a_web_of_objects_is_walked_once(path):
    web = [Linked(tensor=torch.tensor(number)) for number in range(100)]
    for node in web:
        node.parent = list(web)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        torch.save(web[0], path)
    finally:
        sys.setrecursionlimit(limit)
    assert sorted(int(each.whole()) for each in listed(path).tensors.values()) == [*range(100)]


@pytest.mark.parametrize(("protocol", "is_zip"), [(1, True), (2, False), (2, True), (5, True)])
def test_a_pickled_module_has_the_names_of_its_state_dict(path, protocol, is_zip):
    model = Model()
    torch.save(model, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_holds(path, model.state_dict() | {"cache": model.cache, "table": model.table}, orders=[])
    plain = listed(path).as_source(["table"])
    assert list(plain.tensors) == [*model.state_dict(), "table"]
    assert list(plain.passed_over) == ["(top level)", "cache"]
    assert not plain.unread


def test_the_command_on_a_module_and_its_state_dict(tmp_path, capsys):
    def diff():
        status = main(["diff", str(tmp_path / "a.pt"), str(tmp_path / "b.pt"), "--json"])
        result = json.loads(capsys.readouterr().out)
        return status, [n["name"] for n in result["tensors"] if not n["ok"]], result["passed_over"]

    model = torch.nn.Linear(2, 2)
    model.table = torch.zeros(2)
    torch.save(model, tmp_path / "a.pt")
    torch.save(model.state_dict(), tmp_path / "b.pt")
    module = {"(top level)": "torch.nn.modules.linear.Linear"}
    assert diff() == (0, [], module | {"table": "a tensor outside the state dict"})
    model.table += 1
    torch.save(model, tmp_path / "b.pt")
    assert diff() == (1, ["table"], {n: f"{kind}, with equal bytes" for n, kind in module.items()})


def test_a_graph_module(path):
    model = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(2, 3)))
    torch.save(model, path)
    assert_holds(path, model.state_dict())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript(path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3)).eval()
    script = torch.jit.trace(model, torch.ones(2))
    script.save(str(path))
    assert_holds(path, model.state_dict())
    torch.jit.freeze(script).save(str(path))
    assert_holds(path, {f"CONSTANTS.{n}": each for n, each in enumerate(model.parameters())})


def test_no_code_runs_and_nothing_is_imported(tmp_path):
    class Calls:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    made = tmp_path / "made"
    content = {"w": CUBE, "a": Calls(os.mkdir, (str(made),)), "c": Colour.RED}
    content["b"] = Calls(eval, (f"open({str(made)!r}, 'w')",))
    torch.save(content, tmp_path / "a.pt")
    program = """if True:
        import pathlib, sys
        from akg_compare.verify.formats import source
        from akg_compare.verify.formats.torch import reader
        events = set()
        sys.addaudithook(lambda event, _: events.add(event))
        listing = reader.list_torch(source.SourceFile(pathlib.Path(sys.argv[1])))
        bad = events & {"pickle.find_class", "os.mkdir"}
        called = (text.partition("(")[0] for text in listing.texts.values())
        print(*called, *bad, *{"torch", sys.argv[2]} & set(sys.modules))
    """
    command = [sys.executable, "-c", program, tmp_path / "a.pt", __name__]
    root = pathlib.Path(__file__).parents[3]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, cwd=root).stdout
    assert printed.split() == ["posix.mkdir", f"{__name__}.Colour", "builtins.eval"]
    assert not made.exists()


def test_content_that_cannot_be_compared(path):
    cycle = []
    cycle.append(cycle)
    for content, cause in [
        (torch.empty(2, device="meta"), "meta tensor"),
        (torch.quantize_per_tensor(CUBE, 1.0, 0, torch.quint4x2), "quantised as quint4x2"),
        (torch.ones(1).expand(2**40), "repeats its data to 1,099,511,627,776 elements"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "two entries with the path 'a.b'"),
        (cycle, "contains itself"),
        ({"note": "text"}, "no tensors"),
    ]:
        torch.save(content, path)
        assert_refused(path, cause)


def test_other_files_under_a_torch_name(path):
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("weights"))
    assert_refused(path, "a tar archive")
    path.write_bytes(b"\x80\x02}.")
    assert_refused(path, "holds no tensors")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "text")
    assert_refused(path, "without a data.pkl")
    torch.save(CUBE, path)
    rewrite_zip(path, method=zipfile.ZIP_BZIP2)
    assert_refused(path, "other than deflate")


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_a_file_cut_off_anywhere(path, is_zip):
    torch.save({"w": CUBE}, path, _use_new_zipfile_serialization=is_zip)
    for size in range(path.stat().st_size - 1, 0, -3):
        os.truncate(path, size)
        assert_refused(path, "cut off")


def test_a_record_with_too_little_data(path):
    torch.save({"w": torch.ones(1000)}, path)
    rewrite_zip(path, lambda name, content: content[:8] if name == "data/0" else content)
    assert_refused(path, "cut off.*does not have its 4,000 bytes")
