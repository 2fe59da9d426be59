"""Which NVRTC is installed, and what that means for the kernel cache."""

import sys

import pytest

from akg_compare.runtime import cache, toolkit
from tests import processes


@pytest.fixture
def install(tmp_path, own_home, monkeypatch):
    """Lays out empty files as NVIDIA's wheels would, in front of any real ones."""

    def installed(bindings, folder, release, size=1):
        site, major = tmp_path / f"{bindings}-{release}-{size}", release.partition(".")[0]
        (site / f"cuda_bindings-{bindings}.dist-info").mkdir(parents=True, exist_ok=True)
        (site / folder).mkdir(parents=True, exist_ok=True)
        (site / folder / f"libnvrtc.so.{major}").write_bytes(bytes(size))
        (site / folder / f"libnvrtc-builtins.so.{release}").touch()
        monkeypatch.syspath_prepend(site)
        toolkit.nvrtc.cache_clear()
        return site / folder

    yield installed
    toolkit.nvrtc.cache_clear()


def fetched(image):
    return cache.fetch("one kernel", lambda: (image, None), is_cuda=True)[0]


def test_each_nvrtc_has_its_own_entries(install):
    releases = [
        ("13.0.3", "nvidia/cu13/lib", "13.0"),
        ("12.9.4", "nvidia/cuda_nvrtc/lib", "12.6"),
        ("12.9.4", "nvidia/cuda_nvrtc/lib", "12.8"),
        ("12.9.4", "nvidia/cuda_nvrtc/lib", "12.8", 2),
    ]
    cache.fetch("a CPU's", lambda: (b"first", None))
    for is_first in (True, False):
        for each in releases:
            install(*each)
            assert fetched(repr(each).encode() * is_first) == repr(each).encode()
            assert cache.fetch("a CPU's", lambda: (b"again", None))[0] == b"first"


def test_with_no_compiler_any_nvrtcs_entry_will_do(install, monkeypatch):
    install("12.9.4", "nvidia/cuda_nvrtc/lib", "12.8")
    fetched(b"built")
    with monkeypatch.context() as patch:
        patch.setattr(toolkit, "nvrtc", lambda: None)
        assert fetched(b"") == b"built"
    install("13.0.3", "nvidia/cu13/lib", "13.0")
    monkeypatch.setattr(cache, "_compiler_digest", lambda: None)
    assert fetched(b"") == b"built"


def test_a_toolkit_outside_pip(install, monkeypatch):
    folder = install("99.0.0", "toolkit/lib64", "99.4")
    assert toolkit.nvrtc() == ((), "99.0.0")
    monkeypatch.setenv("CUDA_HOME", str(folder.parent))
    toolkit.nvrtc.cache_clear()
    assert toolkit.nvrtc().version == "99.4-1"
    monkeypatch.setattr(sys, "path", [])
    toolkit.nvrtc.cache_clear()
    assert toolkit.nvrtc() is None


def test_a_hit_loads_neither_nvrtc_nor_tvm():
    code = """
        import sys, akg_compare as ac
        ac.compile(ac.isnan, ac.Spec(("n",), "float32"), target="sm_90")
        loaded = {"tvm", "cuda", "akg_compare.runtime.worker"} & set(sys.modules)
        print(sorted(loaded), "nvrtc" in open("/proc/self/maps").read())
    """
    processes.run_python(code)
    assert processes.run_python(code) == "[] False"
