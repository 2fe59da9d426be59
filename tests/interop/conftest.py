import sys

import pytest

from tests import backends, emulator, gpu_libraries


@pytest.fixture(params=["real", "stand-in"])
def open_library(request, monkeypatch):
    if request.param == "real" and not backends.has_gpu():
        pytest.skip("needs a GPU")
    if request.param == "stand-in" and not backends.Cuda().emulator:
        pytest.skip("the real libraries run instead")

    def real(name):
        return getattr(gpu_libraries, name.title())(pytest.importorskip(name))

    def stand_in(name):
        library = gpu_libraries.StandIn(name)
        monkeypatch.setitem(sys.modules, name, library.module)
        return library

    if request.param == "real":
        yield real
    else:
        yield stand_in
        assert not emulator.start().emulated_take_fault()


@pytest.fixture(params=["torch", "cupy"])
def library(request, open_library):
    return open_library(request.param)
