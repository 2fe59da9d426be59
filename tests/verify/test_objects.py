"""Labels, typed values, other libraries' objects and paths never pass unless they agree."""

import collections
import dataclasses
import datetime
import decimal
import types
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import akg_compare as ac
from tests.verify.test_assert_close import failure

X = np.array([1.0, 2.0])


def tells_apart(make, words=""):
    """`make(0)` equals another `make(0)`, and differs from `make(1)`."""
    ac.assert_close(make(0), make(0))
    assert ac.diff_all(make(0), make(0)).ok
    assert words in failure(make(1), make(0))
    assert ac.diff_all(make(1), make(0)).verdict == "DIFFERENT"
    assert ac.diff_all({"a": make(0)}, {"a": make(1)}).verdict == "DIFFERENT"


def grid(lat=0, time=0, **attrs):
    coords = {"lat": (("y", "x"), [X + lat]), "time": np.datetime64(time, "ns"), "x": [5, 6]}
    return xr.DataArray([X], coords, ("y", "x"), attrs=attrs)


def levels(*labels, names=None):
    return pd.Series(X, pd.MultiIndex.from_tuples(labels, names=names))


LABELLED = {
    "2-D coordinate": lambda n: grid(lat=n * 1e-9),
    "scalar coordinate": lambda n: grid(time=n),
    "lost coordinate": lambda n: grid().drop_vars(["time"] * n),
    "xarray index": lambda n: grid().assign_coords(x=[5, 6 + n]),
    "units": lambda n: grid(units="KC"[n]),
    "disjoint": lambda n: pd.Series(X, [2 * n, 2 * n + 1]),
    "frame": lambda n: pd.DataFrame({"a": X}, [0, 1 + n]),
    "large labels": lambda n: pd.Series([1.0], [2.0**53 if n else 2**53 + 1]),
    "levels": lambda n: levels(("a", 1), ("b", n)),
    "level names": lambda n: levels((1, 1), (2, 2), names=["ij"[n], "ji"[n]]),
    "flat or not": lambda n: levels((1, 1), (2, 2)) if n else pd.Series(X, [1, 2]),
    "categorical index": lambda n: pd.Series(X, pd.CategoricalIndex(["a", "bc"[n]])),
    "period index": lambda n: pd.Series(X, pd.PeriodIndex.from_ordinals([1, 2], freq="DM"[n])),
}


@pytest.mark.parametrize("make", LABELLED.values(), ids=LABELLED)
def test_labels_that_differ(make):
    tells_apart(make)
    assert ac.diff(make(0), make(0)).ok
    with pytest.raises(ac.LabelError, match=r"to_numpy|drop_vars|asarray"):
        ac.diff(make(1), make(0))
    ac.assert_close(make(1).to_numpy(), make(0))


def test_a_dropped_coordinate_is_not_compared():
    assert ".drop_vars('lat')" in failure(grid(lat=1), grid())
    ac.assert_close(grid(lat=1).drop_vars("lat"), grid().drop_vars("lat"))


def period(n):
    return pd.Series(pd.PeriodIndex.from_ordinals([7], freq="DM"[n]))


def interval(n):
    return pd.Series(pd.IntervalIndex.from_breaks([0, 1], ("left", "right")[n]))


def fine(n, kind):
    return pa.array([1 + 998 * n, None], kind)


def in_list(column):
    return pa.ListArray.from_arrays([0, len(column)], column)


def in_struct(column):
    return pa.StructArray.from_arrays([column], ["t"])


def in_map(column):
    return pa.MapArray.from_arrays([0, len(column)], ["a", "b"], column)


@pytest.mark.parametrize("library", [lambda n: n, pl.Series, pd.arrays.ArrowExtensionArray])
@pytest.mark.parametrize("nest", [in_list, in_struct, in_map, lambda n: in_list(in_struct(n))])
def test_nanoseconds_inside_a_column(library, nest):
    for kind in pa.time64("ns"), pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns"):
        tells_apart(lambda n, kind=kind: library(nest(fine(n, kind))), "1 of")


@pytest.mark.parametrize("library", [pl.Series, pd.arrays.ArrowExtensionArray])
def test_one_time_is_the_same_in_each_library_and_unit(library):
    for kind in pa.time64, pa.timestamp, pa.duration, lambda n: pa.timestamp(n, "Asia/Tokyo"):
        column = in_list(pa.array([3000], kind("ns")))
        ac.assert_close(library(column), in_list(pa.array([3], kind("us"))))
        ac.assert_close(library(in_list(fine(0, kind("ns")))), in_list(fine(0, kind("ns"))))


@dataclasses.dataclass
class Step:
    grad: np.ndarray = dataclasses.field(compare=False)


class Batch(dict):
    pass


class Guarded:
    def __init__(self, weight):
        self._weight, self._is_ready = weight, True

    @property
    def weight(self):
        return self._weight


def given(holder, **attributes):
    vars(holder).update(attributes)
    return holder


def reader(n):
    return pa.table({"a": X + n, "b": ["x", "y"]}).to_reader()


OTHERS = {
    "Polars time": lambda n: pl.Series(fine(n, pa.time64("ns"))),
    "Arrow time": lambda n: fine(n, pa.time64("ns")),
    "Arrow scalar": lambda n: fine(n, pa.time64("ns"))[0],
    "dictionary": lambda n: fine(n, pa.time64("ns")).dictionary_encode(),
    "period": period,
    "period scalar": lambda n: period(n)[0],
    "Arrow period": lambda n: pa.array(period(n)),
    "Polars period": lambda n: pl.Series(pa.array(period(n))),
    "nested period": lambda n: in_list(pa.array(period(n))),
    "interval": interval,
    "Arrow interval": lambda n: pa.array(interval(n)),
    "Polars interval": lambda n: pl.Series(pa.array(interval(n))),
    "months": lambda n: pa.array([(1, 2, n)], pa.month_day_nano_interval()),
    "zone": lambda n: in_list(pa.array([0], pa.timestamp("ns", [None, "UTC"][n]))),
    "object times": lambda n: pd.Series([{"t": pd.Timestamp(n)}, "text"]),
    "decimal": lambda n: decimal.Decimal(10**20 + n),
    "decimals": lambda n: pl.Series([decimal.Decimal(10**20 + n)]),
    "time of day": lambda n: datetime.time(microsecond=n),
    "categories": lambda n: pd.Categorical(["a"], ["ab"[n], "ba"[n]], ordered=True),
    "enum": lambda n: pl.Series(["a"], dtype=pl.Enum(["ab"[n], "ba"[n]])),
    "dataset": lambda n: grid(lat=n).to_dataset(name="t"),
    "lone coordinate": lambda n: xr.Dataset({"t": ("x", X)}, {"level": [n]}),
    "tree": lambda n: xr.DataTree.from_dict({"a/b": grid(time=n).to_dataset(name="t")}),
    "reader": reader,
    "lazy frame": lambda n: pl.LazyFrame({"a": X + n}),
    "compare=False": lambda n: Step(X + n),
    "beside the fields": lambda n: given(Step(X), scale=X + n),
    "beside the items": lambda n: given(Batch(x=X), mask=X + n),
    "beside a UserDict": lambda n: given(collections.UserDict(x=X), scale=n),
    "beside an array": lambda n: given(X.view(Scaled), scale=n),
    "MultiIndex": lambda n: pd.MultiIndex.from_tuples([(1, n)]),
    "property": lambda n: Guarded(X + n),
    "namespace": lambda n: types.SimpleNamespace(x=X + n),
    "class": lambda n: given((Relu, Gelu)[n](), x=X),
    "deque": lambda n: collections.deque([X, X + n]),
    "values": lambda n: {"a": X + n}.values(),
    "empty": lambda n: {"x": X} | {"state": {}} if n else {"x": X},
    "mask": lambda n: np.ma.array(X, mask=[0, n]),
}
Scaled = type("Scaled", (np.ndarray,), {})
Relu, Gelu = type("Relu", (), {}), type("Gelu", (), {})


@pytest.mark.parametrize("make", OTHERS.values(), ids=OTHERS)
def test_values_and_objects_that_differ(make):
    tells_apart(make)


def test_each_series_beside_a_frame_has_its_labels():
    assert "labels" in failure({"a": pd.Series(X, [3, 4])}, pd.DataFrame({"a": X}))
    ac.assert_close({"a": X}, pd.DataFrame({"a": X}, [3, 4]))


def test_named_tuples_meet_by_name():
    one, other = collections.namedtuple("A", "q k"), collections.namedtuple("B", "k q")
    assert "2 of 2" in failure(one(X, -X), other(X, -X))
    ac.assert_close(one(X, -X), other(-X, X))


def test_check_dtype_holds_for_columns_that_are_no_numbers():
    one, other = pa.array(["a"]), pa.array(["a"], pa.large_string())
    ac.assert_close(one, other)
    assert failure(one, other, check_dtype=True) == "dtype string, expected large_string"


def test_other_attributes_are_settings():
    with pytest.warns(UserWarning, match="@history is 'a', expected 'b'"):
        ac.assert_close(grid(history="a"), grid(history="b"))
    pair = [xr.Dataset({"t": grid()}, attrs={"source": n}) for n in "ab"]
    assert ac.diff_all(*pair).summary().endswith("1 same; settings differ: @source")
    assert not ac.diff_all(*pair, exact=True).ok
    assert ac.diff_all(*pair, exact=True, exclude="@source").ok


class Secret:
    def __init__(self, value):
        self.x, self._hidden = X, value

    def __eq__(self, other):
        return True


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Secret(X + n),
        Secret,
        lambda n: given(Batch(x=X), _weight=X + n),
        lambda n: given(ValueError(n), x=X),
        lambda n: given(type("Random", (np.random.Generator,), {})(np.random.PCG64(n)), x=X),
        lambda n: lambda: n,
    ],
)
def test_state_that_cannot_be_seen_is_refused(make):
    pair = [{"w": X, "odd": make(n)} for n in (0, 1)]
    for call in ac.assert_close, ac.diff_all:
        with pytest.raises(ac.DTypeError, match=r"at .*odd.*: actual is a .*exclude="):
            call(*pair)
    assert ac.diff_all(*pair, exclude="odd*").ok


def test_what_can_be_read_only_once():
    with pytest.raises(ac.DTypeError, match=r"generator.*pass a list"):
        ac.assert_close((n for n in X), (n for n in X))
    assert "Different" in failure([*(n for n in X)], [*(-n for n in X)])
    pair = reader(0), reader(1)
    assert "['a']: Different" in failure(*pair)
    with pytest.raises(ac.DTypeError, match="no rows left"):
        ac.assert_close(*pair)


def test_a_model_is_its_state_dict():
    torch = pytest.importorskip("torch")
    one, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    with pytest.raises(ac.DTypeError, match=r"Linear.*state_dict\(\)"):
        ac.assert_close(one, other)
    assert "['weight']" in failure(one.state_dict(), other.state_dict())


def test_two_keys_with_one_name():
    assert "only in actual" in failure({1: X, "1": X}, {1: X})
    with pytest.raises(ac.ShapeError, match="two entries named '1'"):
        ac.diff_all({1: X, "1": X}, {1: X})


def test_sparse_matrices():
    sparse = pytest.importorskip("scipy.sparse")
    for kind in sparse.csr_array, sparse.coo_matrix, sparse.dok_array:
        tells_apart(lambda n, kind=kind: kind(np.diag(X + n)))
        tells_apart(lambda n, kind=kind: kind((2, 2 + n)), "shape")
    huge = sparse.eye_array(2**15, format="csr")
    with pytest.raises(ac.DTypeError, match="compare slices"):
        ac.assert_close(huge, huge)
    ac.assert_close(huge[:2], huge[:2])


@pytest.fixture
def fresh(tmp_path):
    names = (tmp_path / str(n) for n in range(1000))
    return lambda suffix: next(names).with_suffix(suffix)


def test_open_files_of_numpy_and_h5py(fresh):
    def npz(n):
        np.savez(path := fresh(".npz"), w=X + n)
        return np.load(path)

    def hdf5(w=0, scale=0, text=0):
        file = h5py.File(fresh(".h5"), "w")
        file["g/w"], file["names"], file["title"] = X + w, ["a", "bc"[text]], "run"
        file["g/w"].attrs["scale_factor"] = scale
        return file

    tells_apart(npz, "['w']")
    tells_apart(hdf5, "['g']['w']")
    tells_apart(lambda n: hdf5(scale=n), "scale_factor")
    tells_apart(lambda n: hdf5(text=n), "['names']")
    (closed := hdf5()).close()
    with pytest.raises(ac.DTypeError, match="closed"):
        ac.assert_close(closed, closed)


def test_zarr():
    zarr = pytest.importorskip("zarr")

    def group(n):
        root = zarr.group()
        root.create_group("g").create_array("w", data=X + n)
        return root

    tells_apart(group, "['g']['w']")
    tells_apart(lambda n: group(n)["g/w"], "2 of 2 elements")


def test_netcdf(fresh):
    netcdf = pytest.importorskip("netCDF4")

    def dataset(value=0, time=0, units=0, name=0):
        root = netcdf.Dataset(fresh(".nc"), "w", diskless=True)
        root.createDimension("time", 2)
        root.createVariable("time", "f8", "time")[:] = X + time * 1e-3
        root["time"].units = f"days since 200{units}-01-01"
        root.createVariable("g/t", "f8", "time")[:] = np.ma.array(X + value, mask=[0, 1])
        root.createVariable("name", str, "time")[:] = np.array(["a", "bc"[name]], object)
        root.createVariable("crs", "i4")
        return root

    for part in "value", "time", "units", "name":
        tells_apart(lambda n, part=part: dataset(**{part: n}))
    assert "coordinates" in failure(dataset(time=1), dataset(), atol=1)


def test_onnx_runtime():
    runtime = pytest.importorskip("onnxruntime")
    tells_apart(lambda n: runtime.OrtValue.ortvalue_from_numpy(X + n), "2 of 2 elements")


def test_duckdb():
    duckdb = pytest.importorskip("duckdb")
    tells_apart(lambda n: duckdb.sql(f"select {n} as a, 'x' as b"), "['a']")
    ac.assert_close(duckdb.sql("select 1 as a"), pl.DataFrame({"a": [1]}))


@pytest.mark.exhaustive
@pytest.mark.parametrize("window", [None, 4])
def test_the_cache_of_a_language_model(window):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    outputs = pytest.importorskip("transformers.modeling_outputs")
    config = transformers.MistralConfig(num_hidden_layers=2, sliding_window=window)

    def output(n):
        cache, keys = transformers.DynamicCache(config=config), torch.ones(1, 1, 2, 2)
        cache.update(keys, keys + n, 0)
        return outputs.CausalLMOutputWithPast(logits=keys, past_key_values=cache)

    tells_apart(output, "].layers[0].values")


def test_a_recording_has_numbers_arrays_and_the_models_own_object():
    torch = pytest.importorskip("torch")

    def recording(output):
        model = type("Model", (torch.nn.Module,), {"forward": lambda _: (torch.ones(1), output)})()
        with ac.record(model) as recorded:
            model()
        return recorded

    tells_apart(lambda n: recording(0.5 + n), "<output>:1")
    tells_apart(lambda n: recording(X[::-1] + n), "<output>:1")
    tells_apart(lambda n: recording(types.SimpleNamespace(boxes=torch.ones(2) + n)), "1.boxes")


@pytest.mark.parametrize("kind", [Path, str, ac.open_tensors])
def test_paths_stand_for_their_files(fresh, kind):
    def saved(n):
        np.savez(path := fresh(".npz"), w=X + n, b=X)
        return kind(path)

    ac.assert_close(saved(0), saved(0))
    assert failure(saved(1), saved(0)).startswith("1 of 2 leaves differ\n['w']: Different")
    ac.assert_close({"w": X, "b": X, "unused": {}}, saved(0))
    assert "['w']: Different" in failure(saved(1), {"w": X, "b": X})


def test_other_paths_stay_values(tmp_path):
    ac.assert_close({"output_dir": tmp_path}, {"output_dir": tmp_path})
    ac.assert_close("relu", "relu")
    assert "expected 'relu'" in failure(str(tmp_path), "relu")
    with pytest.raises(ac.FormatError, match="absent"):
        ac.assert_close(tmp_path / "absent.npz", tmp_path / "absent.npz")


def test_a_file_that_was_missed_fails(tmp_path):
    from safetensors.numpy import save_file

    for name in "ab":
        (tmp_path / name).mkdir()
        save_file({"w": X}, tmp_path / name / "model.safetensors")
    (tmp_path / "a" / "more").mkdir()
    np.savez(tmp_path / "a" / "more" / "head.npz", head=X)
    pair = tmp_path / "a", tmp_path / "b"
    message = failure(*pair)
    assert message.startswith("INCOMPLETE")
    assert "head.npz" in message
    assert "diff_all" in message
    assert ac.diff_all(*pair, exclude="more/*").ok
    with pytest.warns(UserWarning, match="not read"):
        nested = [{"model": ac.open_tensors(each)} for each in (pair[0], pair[0])]
    with pytest.raises(ac.DTypeError, match=r"head\.npz.*not read"):
        ac.assert_close(*nested)


def test_a_warning_of_the_command_reaches_python(fresh):
    np.savez(one := fresh(".npz"), w=X * 2)
    np.savez(other := fresh(".npz"), w=X)
    with pytest.warns(UserWarning, match="under 20 dB") as seen:
        ac.assert_close(one, other, atol=5)
    assert seen[0].filename == __file__


def test_a_message_tells_of_the_tolerance_only_if_it_counts():
    def labels(actual, **options):
        return {n.split(":")[0].strip() for n in failure(actual, X, **options).splitlines()}

    own = {"tolerance", "worst", "first", "range"}
    assert not own & labels(X * 1.1, min_snr=60)
    assert {"required", "max abs", "SNR"} <= labels(X * 1.1, min_snr=60)
    assert own & labels(X * [np.nan, 1.1], min_snr=60) == {"worst"}
    assert own <= labels(X * 1.1, min_snr=60, atol=0.01)
    assert own <= labels(X * 1.1, max_mismatch_share=0.1)


def carrying(base, name, value, **members):
    kind = type("Own", (base,), members)
    made = X.view(kind) if base is np.ndarray else kind({"w": X} if base is dict else [X])
    setattr(made, name, value)
    return made


@pytest.mark.parametrize("base", [dict, list])
def test_a_subclass_is_compared_with_its_private_values_and_its_slots(base):
    tells_apart(lambda n: carrying(base, "_scale", 1 + n), "_scale")
    tells_apart(lambda n: carrying(base, "_axes", ["x", "yz"[n]]), "_axes")
    tells_apart(lambda n: carrying(base, "scale", 1 + n, __slots__=("scale",)), "scale")
    ac.assert_close(own := carrying(base, "_scale", 1), base(own))
    assert ac.diff_all(carrying(base, "_scale", 2), own, exclude="*@_scale").ok
    with pytest.raises(ac.DTypeError, match="private attribute"):
        ac.assert_close(*(carrying(base, "_cache", {"k": X + n}) for n in (0, 1)))


def test_an_array_is_compared_with_the_text_that_it_carries():
    tells_apart(lambda n: carrying(np.ndarray, "unit", "mk"[n]), "unit")


def test_a_private_name_for_a_public_attribute_is_no_hidden_state():
    torch = pytest.importorskip("torch")
    tells_apart(lambda n: torch.distributions.Categorical(torch.tensor([1.0, 1 + n])), "probs")


def test_objects_of_two_classes_meet_once_the_class_is_excluded():
    one, other = (type(name, (), {})() for name in ("Port", "Reference"))
    one.w = other.w = X
    assert [row.name for row in ac.diff_all(one, other).rows if not row.ok] == ["@class"]
    assert ac.diff_all({"a": one}, {"a": other}, exclude="*@class").ok
    one.w = X + 1
    assert not ac.diff_all(one, other, exclude="*@class").ok


def test_integers_and_durations_beyond_64_bits_must_be_equal():
    tells_apart(lambda n: np.random.default_rng(n).bit_generator.state, "['inc']")
    tells_apart(lambda n: [2**70 + n, 1])
    tells_apart(lambda n: datetime.timedelta(999_999_998, 0, n))
    with pytest.raises(ac.DTypeError, match="microseconds"):
        ac.diff(datetime.timedelta.max, datetime.timedelta.max - datetime.timedelta.resolution)


@pytest.mark.parametrize("kind", [pl.DataFrame, pa.table])
@pytest.mark.parametrize("index", [pd.Index(["p", "q"]), pd.Index([7, 8], name="id")])
def test_an_index_with_data_does_not_pass_against_a_frame_with_none(kind, index):
    frame, bare = pd.DataFrame({"a": X}, index), kind({"a": X})
    assert "only actual has an index" in failure(frame, bare)
    assert not ac.diff_all(bare, frame).ok
    ac.assert_close(frame.reset_index(drop=True), bare)
    ac.assert_close(frame.reset_index(names="id"), kind({"id": [*index], "a": X}))
    ac.assert_close(pd.DataFrame({"a": X}, [3, 9]), bare)


@pytest.mark.parametrize("size", [64, 1 << 15])
def test_a_fill_value_that_bfloat16_rounds_up_is_no_signal(size):
    pair = np.random.default_rng(0).normal(size=(2, size)).astype(ml_dtypes.bfloat16)
    pair[:, 5] = -1e4
    assert ac.diff(*pair).snr_db < 0


def test_a_groups_attributes_meet_those_of_a_file(fresh):
    def saved(n):
        with h5py.File(path := fresh(".h5"), "w") as file:
            file["g/w"] = X
            file["g"].attrs["step"] = file["g/w"].attrs["scale_factor"] = 1 + n
            file.attrs.update(act=np.bytes_("ab"[n]), sizes=[1, n], one=[n], names=["x", "yz"[n]])
            file.attrs["config"] = f'{{"theta": {n}}}'
        return path

    options = {"exact": True, "rename": {"/": "."}}
    with h5py.File(saved(0)) as group:
        assert ac.diff_all(group, saved(0), **options).ok
        result = ac.diff_all(saved(1), group, **options)
    assert result.verdict == "DIFFERENT"
    assert result.settings == {
        "@act": ("b", "a"),
        "@config.theta": (1, 0),
        "@names": (["x", "z"], ["x", "y"]),
        "@one": (1, 0),
        "@sizes": ([1, 1], [1, 0]),
        "g@step": (2, 1),
        "g.w@scale_factor": (2, 1),
    }


def test_a_recording_names_what_it_leaves_out():
    torch = pytest.importorskip("torch")
    box = types.SimpleNamespace(w=torch.ones(1), _hidden=torch.ones(1), _flag=True)
    layer = type("Layer", (torch.nn.Module,), {"forward": lambda _: box})()
    forward = {"forward": lambda self: (self.layer(), "cat", None)}
    model = type("Model", (torch.nn.Module,), forward)()
    model.layer = layer
    with pytest.warns(RuntimeWarning) as caught, ac.record(model) as recorded:
        model()
    assert [*recorded] == ["<output>:0.w"]
    names = "layer (SimpleNamespace), <output>:0._hidden (private), <output>:1 (str);"
    assert names in str(caught.pop().message)


def test_a_word_equals_itself_though_it_names_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("test").mkdir()
    ac.assert_close("test", "test")
    with pytest.raises(ac.FormatError, match="no weights"):
        ac.assert_close("./test", "./test")


def test_long_integers_and_decimals_meet_those_of_a_torch_file(fresh):
    torch = pytest.importorskip("torch")

    def state(n):
        own = {"seed": -(2**300) - n, "price": decimal.Decimal(n), "w": torch.ones(1)}
        return own | np.random.default_rng(n).bit_generator.state

    torch.save(state(0), path := fresh(".pt"))
    assert ac.diff_all(state(0), path).ok
    failing = {row.name for row in ac.diff_all(path, state(1)).rows if not row.ok}
    assert failing == {"seed", "price", "state.state", "state.inc"}
