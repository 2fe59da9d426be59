"""The DLPack specification, as its consumer and as its producer."""

import ctypes
import sys

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.interop import dlpack
from akg_compare.ir.plan.strided import View
from tests.strict import fuse

X = np.float32([1, 5, 3, 9])
name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def struct_in(capsule):
    return dlpack._Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))


class Producer:
    """Offers NumPy's own capsules, after `spoil` has seen their struct."""

    def __init__(self, values, spoil=lambda struct: None):
        self.values, self.spoil, self.requests, self.capsules = values, spoil, [], []

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **request):
        self.requests.append(request)
        self.capsules.append(self.values.__dlpack__(**request))
        self.spoil(struct_in(self.capsules[-1]))
        return self.capsules[-1]


class Copier(Producer):
    """Refuses `copy=False`, and forgets to flag its copy."""

    def __dlpack__(self, copy=None, **request):
        if copy is False:
            raise BufferError("it is not contiguous")
        return self.values.copy().__dlpack__(**request)


class Flagger(Producer):
    """Copies whatever it is asked, and says so."""

    def __dlpack__(self, copy=None, **request):
        return self.values.__dlpack__(copy=True, **request)


def test_a_capsule_is_renamed_and_its_deleter_runs_once():
    producer = Producer(values := X.copy())
    references = sys.getrefcount(values)
    assert ac.less(producer, 4.0).tolist() == [True, False, True, False]
    assert {name_of(each) for each in producer.capsules} == {b"used_dltensor_versioned"}
    assert sys.getrefcount(values) == references
    producer.capsules.clear()
    assert sys.getrefcount(values) == references


def test_a_capsule_may_have_no_deleter():
    def forget(struct):
        struct.manager[1] = None

    assert ac.count(Producer(X.copy(), forget)) == 4


SPOILT = {
    "major version 2, and we read 1": lambda struct: struct.version.__setitem__(0, 2),
    "names device type 1 but gave type 2": lambda struct: setattr(struct.tensor, "device_type", 2),
    "elements but no memory": lambda struct: setattr(struct.tensor, "data", 0),
    "no valid shape": lambda struct: setattr(struct.tensor, "ndim", -1),
    "no valid shape;": lambda struct: struct.tensor.shape.__setitem__(0, -4),
}


@pytest.mark.parametrize("message", SPOILT)
def test_a_capsule_that_cannot_be_read_is_refused_and_given_back(message):
    producer = Producer(values := X.copy(), SPOILT[message])
    references = sys.getrefcount(values)
    with pytest.raises(ac.DTypeError, match=f"input2 cannot be shared through DLPack.*{message}"):
        ac.less(X, producer)
    assert sys.getrefcount(values) == references


def test_a_later_minor_version_is_read():
    assert ac.count(Producer(X, lambda struct: struct.version.__setitem__(1, 99))) == 4


def test_what_is_no_unused_capsule_is_refused():
    producer = Producer(X)
    ac.count(producer)
    for given in (producer.capsules[0], None):
        producer.__dlpack__ = lambda given=given, **_: given
        with pytest.raises(ac.DTypeError, match="no unused capsule"):
            ac.count(producer)


def test_jax_is_never_given_the_stream_that_it_would_take_for_a_handle(monkeypatch):
    array, streams = pytest.importorskip("jax.numpy").asarray(X), []
    module = pytest.importorskip("jax._src.dlpack")
    export = module.to_dlpack
    monkeypatch.setattr(
        module, "to_dlpack", lambda x, stream, **_: streams.append(stream) or export(x)
    )
    assert not dlpack.borrow(array, "x", stream=dlpack.NO_STREAM).is_writable
    assert streams == [None]


def increment(x):
    x[...] = x + 1
    return x


def test_a_write_asks_for_no_copy():
    producer = Producer(X.copy())
    ac.add(X, 1.0, out=producer)
    fuse(increment)(producer)
    assert producer.values.tolist() == (X + 2).tolist()
    assert all(request["copy"] is False for request in producer.requests)


@pytest.mark.parametrize("kind", [Copier, Flagger])
def test_a_copy_is_read_but_not_written(kind):
    producer = kind(X.copy())
    assert ac.count(producer) == 4
    with pytest.raises(ac.ShapeError, match=r"out is .*only a copy"):
        ac.add(X, 1.0, out=producer)
    with pytest.raises(ac.ShapeError, match="x is read-only"):
        fuse(increment)(producer)


def test_a_copy_on_cuda_is_not_written(cuda):
    x, out = cuda.put(X, X.copy())
    where = out.storage.address + out.offset, (2, 0), View.dense("float32", X.shape)
    out.__dlpack__ = lambda **_: dlpack.lend(*where, out, (1, 0), dlpack.IS_COPIED)
    with pytest.raises(ac.ShapeError, match="only a copy"):
        ac.add(x, 1.0, out=out)


@pytest.fixture
def result(cuda):
    return ac.add(*cuda.put(X), 1.0)


@pytest.mark.parametrize("asked", [None, (0, 8), (1, 0), (2, 0)], ids=str)
def test_a_cuda_result_gives_the_version_that_is_asked_for(result, asked):
    references, capsule = sys.getrefcount(result), result.__dlpack__(max_version=asked)
    if asked is None or asked < (1, 0):
        assert name_of(capsule) == b"dltensor"
    else:
        found = struct_in(capsule)
        assert (found.version[0], found.flags, found.tensor.data) == (1, 0, result.address)
    assert sys.getrefcount(result) == references + 1
    del capsule
    assert sys.getrefcount(result) == references


def test_a_cuda_result_is_copied_to_the_host_for_numpy(result):
    copy = np.from_dlpack(result, device="cpu")
    assert (copy.tolist(), copy.flags.writeable) == ((X + 1).tolist(), True)
    capsule = result.__dlpack__(max_version=(1, 0), dl_device=(1, 0))
    assert (struct_in(capsule).flags, struct_in(capsule).tensor.device_type) == (2, 1)
    for device in ((1, 0), (2, 1), (10, 0)):
        with pytest.raises(BufferError, match="is on DLPack device"):
            result.__dlpack__(dl_device=device, copy=device != (1, 0))


def test_a_cuda_result_is_copied_on_its_device(cuda, result):
    capsule = result.__dlpack__(max_version=(1, 1), dl_device=(2, 0), copy=True)
    found = struct_in(capsule)
    assert (found.flags, found.tensor.device_type) == (2, 2)
    assert found.tensor.data != result.address
    assert cuda.queue.read(found.tensor.data, X.nbytes) == (X + 1).tobytes()


@pytest.mark.parametrize("stream", [0, -2, "1", 1.0, 2**64])
def test_a_cuda_result_refuses_what_is_no_stream(result, stream):
    with pytest.raises(ac.OptionError, match="stream is"):
        result.__dlpack__(stream=stream)


def test_an_empty_cuda_result_has_no_address(cuda):
    capsule = ac.add(*cuda.put(X[:0]), 1.0).__dlpack__(max_version=(1, 0))
    assert struct_in(capsule).tensor.data == 0
