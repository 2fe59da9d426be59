"""ONNX models, as the onnx package writes them."""

import os
import random

import ml_dtypes
import numpy as np
import pytest

import akg_compare as ac
from akg_compare.verify.formats.checkpoint import open_checkpoint
from akg_compare.verify.formats.tensors import MappedTensor, OpaqueTensor, StoredTensor
from tests.verify.formats.test_files import (
    CUBE,
    NARROW,
    PLAIN,
    assert_holds,
    assert_refused,
    gather,
)

onnx = pytest.importorskip("onnx")
helper, Tensor = onnx.helper, onnx.TensorProto
raw = onnx.numpy_helper.from_array
ARRAYS = PLAIN | NARROW | {np.dtype(code).name: CUBE.astype(code) for code in "bBhHiIlLefdD"}


def typed(array, name):
    return helper.make_tensor(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array
    )


def graph(tensors=(), nodes=(), sparse=()):
    return helper.make_graph(nodes, "g", [], [], tensors, sparse_initializer=sparse)


def constant(name, **value):
    return helper.make_node("Constant", [], [name], **value)


def sparse(values, indices, shape):
    return helper.make_sparse_tensor(raw(values, "s"), raw(np.int64(indices)), shape)


def external(location="data", shape=(60,), **entries):
    tensor = Tensor(name="w", dims=shape, data_type=Tensor.FLOAT, data_location=Tensor.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def write(path, *parts, functions=(), **named):
    path.parent.mkdir(parents=True, exist_ok=True)
    model = helper.make_model(graph(*parts, **named), functions=functions)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("form", [raw, typed])
def test_initializers_in_the_files_order(tmp_path, form):
    path = write(tmp_path / "a.onnx", [form(array, name) for name, array in ARRAYS.items()])
    assert_holds(path, ARRAYS)
    assert list(open_checkpoint(path)[0].tensors) == list(ARRAYS)


@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn", "float8_e8m0fnu"])
def test_narrow_types_have_the_same_bytes_in_either_form(tmp_path, name):
    array = np.array([1, 2, 4], getattr(ml_dtypes, name))
    path = write(tmp_path / "a.onnx", [raw(array, "raw"), typed(array, "typed")])
    for tensor in open_checkpoint(path)[0].tensors.values():
        assert (tensor.stored_dtype, tensor.shape) == (name, (3,))
        assert gather(tensor.data).tobytes() == raw(array).raw_data


def test_every_type_of_the_library_has_a_row(tmp_path):
    kinds = helper.get_all_tensor_dtypes() - {Tensor.STRING}
    tensors = [raw(np.ones(5, helper.tensor_dtype_to_np_dtype(n)), str(n)) for n in kinds]
    listed = open_checkpoint(write(tmp_path / "a.onnx", tensors))[0].tensors
    assert [isinstance(n, StoredTensor | OpaqueTensor) for n in listed.values()] == [True] * len(
        kinds
    )


def test_strings_that_are_cut_elsewhere_differ(tmp_path):
    a, b = (
        write(tmp_path / f"{words[0]}.onnx", [raw(np.array(words, object), "s")])
        for words in (["ab", "c"], ["a", "bc"])
    )
    assert (ac.diff_all(a, a).ok, ac.diff_all(a, b).ok) == (True, False)


def test_weights_in_nodes_subgraphs_and_functions(tmp_path):
    branches = {"then_branch": graph([raw(CUBE, "w")]), "else_branch": graph([raw(-CUBE, "w")])}
    nodes = [
        constant("c", value=raw(CUBE)),
        constant("list", value_floats=[1.0, 2.0]),
        helper.make_node("If", ["x"], ["y"], **branches),
        helper.make_node("LinearRegressor", [], ["z"], domain="ai.onnx.ml", coefficients=[0.5]),
        helper.make_node("Transpose", ["x"], ["t"], perm=[1, 0]),
    ]
    function = helper.make_function("my", "F", [], [], [constant("c", value=raw(2 * CUBE))], [])
    arrays = {"c": CUBE, "list": np.float32([1, 2]), "z/coefficients": np.float32([0.5])}
    arrays |= {"y/then_branch/w": CUBE, "y/else_branch/w": -CUBE, "my:F/c": 2 * CUBE}
    assert_holds(write(tmp_path / "a.onnx", nodes=nodes, functions=[function]), arrays)


def test_small_constants_count_between_two_graphs_and_are_listed_otherwise(tmp_path):
    for side, factor in ("a", 0.5), ("b", 0.25):
        nodes = [constant("factor", value_float=factor), constant("w", value=raw(CUBE))]
        write(tmp_path / side / "model.onnx", nodes=nodes)
    rows = ac.diff_all(tmp_path / "a", tmp_path / "b").rows
    assert {row.name: row.status for row in rows} == {"factor": "different", "w": "same"}
    result = ac.diff_all(tmp_path / "a", {"w": CUBE})
    assert (result.ok, result.passed_over) == (True, {"factor": "constant"})
    assert not ac.diff_all(tmp_path / "a", {"w": CUBE, "factor": np.float32(1)}).ok


@pytest.mark.parametrize("find", [np.flatnonzero, np.argwhere])
def test_sparse_initializers(tmp_path, find):
    dense = np.where(CUBE % 7 == 3, CUBE, 0)
    held = sparse(dense[dense != 0], find(dense), dense.shape)
    assert_holds(write(tmp_path / "a.onnx", sparse=[held]), {"s": dense})


@pytest.mark.parametrize("data", ["model.onnx_data", "model.onnx.data", "weights.bin", None])
def test_external_data_is_mapped_and_counts_as_read(tmp_path, data):
    model = helper.make_model(graph([raw(CUBE, "a"), raw(-CUBE, "b")]))
    options = {
        "all_tensors_to_one_file": bool(data),
        "location": data,
        "size_threshold": 0,
    }
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, **options)
    assert_holds(tmp_path, {"a": CUBE, "b": -CUBE})
    listing, files = open_checkpoint(tmp_path)
    assert isinstance(listing.tensors["b"], MappedTensor)
    assert (files.read, files.missed) == (set(os.listdir(tmp_path)), set())


@pytest.mark.parametrize("is_shared", [False, True])
def test_external_data_in_a_hugging_face_cache(tmp_path, is_shared):
    blobs, folder = tmp_path / "models--m/blobs", tmp_path / "models--m/snapshots/main/onnx"
    write(blobs / "1", [external()])
    CUBE.tofile(blobs / "2")
    if is_shared:
        (tmp_path / "blobs/ab").mkdir(parents=True)
        (blobs / "2").rename(tmp_path / "blobs/ab/2")
        (blobs / "2").symlink_to("../../blobs/ab/2")
    folder.mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../../blobs/1")
    (folder / "data").symlink_to("../../../blobs/2")
    assert_holds(folder.parent, {"w": CUBE.ravel()})


@pytest.mark.parametrize("store", ["store", "blobs"])
def test_a_linked_model_does_not_open_the_folder_of_its_target(tmp_path, store):
    write(tmp_path / store / "1", [external()])
    CUBE.tofile(tmp_path / store / "2")
    (folder := tmp_path / "model").mkdir()
    (folder / "a.onnx").symlink_to(f"../{store}/1")
    (folder / "data").symlink_to(f"../{store}/2")
    assert_refused(folder / "a.onnx", "out of its folder")


@pytest.mark.parametrize("location", ["../outside", "{}/outside", "link", "up/outside", "a\0"])
def test_external_data_outside_the_folder(tmp_path, location):
    CUBE.tofile(tmp_path / "outside")
    path = write(tmp_path / "model/a.onnx", [external(location.format(tmp_path))])
    (tmp_path / "model/link").symlink_to("../outside")
    (tmp_path / "model/up").symlink_to("..")
    assert_refused(path, "(not in|out of) its folder")


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([external(offset=4)], "cut off"),
        ([external(shape=[2**40])], "cut off"),
        ([external(offset=-4)], "'-4' as offset"),
        ([external(length=8)], "a length of 8"),
        ([external("absent")], "does not exist"),
        ([external("")], "names no file"),
        ([Tensor(dims=[2**40], data_type=Tensor.FLOAT, raw_data=b"1234")], "but 4 are stored"),
        ([Tensor(dims=[2**40], data_type=Tensor.INT4, int32_data=[1])], "1 numbers are stored"),
        ([Tensor(dims=[1], data_type=Tensor.FLOAT, float_data=[1, 2])], "2 numbers are stored"),
        ([Tensor(dims=[2], data_type=Tensor.STRING)], "strings of shape"),
        ([Tensor(dims=[-1], data_type=Tensor.FLOAT)], "impossible shape"),
        ([Tensor(dims=[1], data_type=999)], "unknown type 999"),
        ([raw(CUBE, "w")] * 2, "two tensors named 'w'"),
        ([], "no tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_cannot_be_followed(tmp_path, tensors, cause):
    CUBE.tofile(tmp_path / "data")
    assert_refused(write(tmp_path / "a.onnx", tensors), cause, tmp_path)


@pytest.mark.parametrize(
    ("indices", "shape", "cause"),
    [
        ([1, 1], [4], "out of order"),
        ([1, 4], [4], "range"),
        ([[0, 0], [0, 2]], [2, 2], "range"),
        ([1], [4], "one index for each value"),
        ([1, 2], [2**40], "when dense"),
    ],
)
def test_sparse_tensors_that_cannot_be_followed(tmp_path, indices, shape, cause):
    held = sparse(np.float32([1, 2]), indices, shape)
    assert_refused(write(tmp_path / "a.onnx", sparse=[held]), cause)


def damaged_models(folder, count):
    CUBE.tofile(folder / "data")
    small = np.float32([1, 2])
    tensors = [raw(small, "r"), typed(small.astype(ml_dtypes.int4), "t"), external(offset=0)]
    nodes = [
        constant("c", value_strings=["x"]),
        helper.make_node("Loop", [], ["y"], body=graph([typed(small, "w")])),
    ]
    path = write(folder / "a.onnx", tensors, nodes, [sparse(small, [[0, 1], [1, 0]], [2, 2])])
    sound, rng = path.read_bytes(), random.Random(0)
    for _ in range(count):
        content = bytearray(sound)
        for _ in range(rng.randint(1, 2)):
            content[rng.randrange(len(sound))] = rng.randrange(rng.choice([32, 256]))
        path.write_bytes(content[: rng.choice([None] * 9 + [rng.randrange(len(sound))])])
        yield path


def test_damaged_files_are_read_or_refused(tmp_path):
    count, refused = 400, 0
    for path in damaged_models(tmp_path, count):
        try:
            for tensor in open_checkpoint(path)[0].tensors.values():
                gather(tensor.data if isinstance(tensor, OpaqueTensor) else tensor, limit=1 << 20)
        except ac.FormatError:
            refused += 1
    assert count / 4 < refused < count
