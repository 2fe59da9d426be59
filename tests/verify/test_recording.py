"""`ac.record`, and the order that a saved recording keeps."""

import collections
import copy
import dataclasses
import json
import os
import pickle
import resource

import numpy as np
import pytest
import safetensors.numpy

import akg_compare as ac
from akg_compare.verify.formats.safetensors import list_safetensors
from akg_compare.verify.formats.source import SourceFile

torch = pytest.importorskip("torch")
nn = torch.nn
X = torch.linspace(-1, 1, 8).reshape(2, 4)
NAMES = ["0", "1.0", "1.1", "1", "<output>"]


class Returns(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, _):
        return self.value


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)))


def recorded(model, *inputs, **options):
    with ac.record(model, **options) as activations:
        model(*inputs or [X])
    return activations


def has_hooks(model):
    return any(module._forward_hooks for module in model.modules())


def listed(path):
    return list(list_safetensors(SourceFile(path)).tensors)


@pytest.mark.parametrize("keep_on_device", [False, True])
def test_copies_in_finishing_order_that_later_steps_cannot_spoil(model, keep_on_device):
    with ac.record(model, keep_on_device=keep_on_device) as activations:
        result = model(X)
    assert list(activations) == NAMES
    assert torch.equal(result, model(X))
    assert torch.equal(activations["0"], model[0](X))
    assert activations["0"].min() < 0 == activations["1.0"].min()
    assert result.requires_grad
    assert not any(n.requires_grad for n in activations.values())
    assert list(activations) == NAMES
    assert not has_hooks(model)
    assert repr(activations) == "<Recording of 5 tensors, 112 bytes>"
    with pytest.raises(TypeError):
        activations["0"] = X


def test_no_hooks_are_left_after_an_exception(model):
    with pytest.raises(RuntimeError, match="shapes"), ac.record(model) as activations:
        model(model(X))
    assert not has_hooks(model)
    assert list(activations) == NAMES


def test_a_copy_made_inside_the_block_does_not_record(model):
    with ac.record(model) as activations:
        model(X)
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert all(torch.equal(twin(X), model(X)) for twin in twins)
    assert list(activations) == NAMES


def test_shared_modules_and_second_calls():
    layer = nn.Linear(4, 4)
    activations = recorded(nn.Sequential(layer, nn.Tanh(), layer))
    assert list(activations) == ["0", "1", "0#2", "<output>"]
    assert torch.equal(activations["0#2"], layer(layer(X).tanh()))


@pytest.mark.filterwarnings("ignore:not recorded")
def test_nested_outputs():
    pair = collections.namedtuple("Pair", "low high")
    output = dataclasses.make_dataclass("Output", ["logits", "cache", "states"])
    value = (X, None, {"a": pair(X + 1, None), 0: output(X + 2, object(), [X + 3, X + 4])}, "text")
    activations = recorded(nn.Sequential(Returns(value)), exclude="<output>")
    names = ["0", "0:2.a.low", "0:2.0.logits", "0:2.0.states.0", "0:2.0.states.1"]
    assert list(activations) == names
    assert all(torch.equal(activations[name], X + step) for step, name in enumerate(names))


def test_names_never_collide(tmp_path):
    parts = {"m": Returns({"a.b": X, "a": {"b": X + 1}}), "__metadata__": Returns(X + 2)}
    activations = recorded(nn.Sequential(collections.OrderedDict(parts)), exclude="<*")
    assert list(activations) == ["m:a.b", "m:a.b'", "__metadata__'"]
    assert all(torch.equal(got, X + step) for step, got in enumerate(activations.values()))
    activations.save(tmp_path / "a.safetensors")
    assert listed(tmp_path / "a.safetensors") == list(activations)


def test_globs(model):
    assert list(recorded(model, include="1*", exclude=["*.0"])) == ["1.1", "1"]


def test_wrappers_leave_the_names_alone(model, tmp_path):
    assert list(recorded(nn.DataParallel(model))) == NAMES
    assert list(recorded(nn.Sequential(model[0], nn.DataParallel(model[1])))) == NAMES
    spread = nn.DataParallel(model)
    spread.device_ids = [0, 1]
    with pytest.raises(ac.TargetError, match="no fixed order"):
        recorded(spread)


@pytest.mark.parametrize("way", ["wrapper", "method", "forward"])
def test_a_model_that_is_already_compiled(model, way):
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    model = type("Own", (nn.Sequential,), {"forward": lambda self, x: self[1](self[0](x))})(*model)
    if way == "wrapper":
        model = torch.compile(model, backend=backend)
    elif way == "method":
        model.compile(backend=backend)
    else:
        model.forward = torch.compile(model.forward, backend=backend)
    model(X)
    with pytest.warns(RuntimeWarning, match="eagerly") as caught:
        assert list(recorded(model)) == NAMES
    assert caught.pop(RuntimeWarning).filename == __file__
    model(X)
    assert len(runs) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_script_module_is_one_layer(model):
    model[1] = torch.jit.script(model[1])
    assert list(recorded(model)) == ["0", "1", "<output>"]
    with pytest.raises(ac.DTypeError, match="before it is scripted"):
        recorded(model[1])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_layouts_become_dense():
    padded = torch.stack([X[0], X[1] * torch.tensor([1, 1, 0, 0])])
    cases = [
        (X.to_sparse(), X),
        (X.to_sparse_csr(), X),
        (torch.nested.nested_tensor([X[0], X[1, :2]]), padded),
        (torch.nested.nested_tensor([X[0], X[1, :2]], layout=torch.jagged), padded),
        (torch.quantize_per_tensor(X.round(), 0.5, 0, torch.qint8), X.round()),
        ((X * 1j).conj(), X * -1j),
        (X.T, X.T),
        (nn.Parameter(X), X),
    ]
    for value, dense in cases:
        (got,) = recorded(Returns(value)).values()
        assert type(got) is torch.Tensor
        assert got.is_contiguous()
        np.testing.assert_array_equal(got.numpy(), dense.numpy())


@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_an_encoder_leaves_its_fast_path_and_changes_only_by_rounding():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    inputs = torch.randn(2, 3, 8), None, torch.tensor([[False] * 3, [False, False, True]])
    activations = recorded(encoder, *inputs)
    assert activations["layers.1.linear1"].shape == (2, 3, 16)
    torch.testing.assert_close(activations["<output>"], encoder(*inputs))


def test_bad_input(model):
    cycle = []
    cycle += [cycle, cycle]
    for subject, options, error, text in [
        (len, {}, ac.DTypeError, "pass a torch.nn.Module"),
        (model, {"include": "2*"}, ac.OptionError, "matches no module"),
        (model, {"include": 2}, ac.OptionError, "include is 2"),
        (model, {"exclude": "*"}, ac.OptionError, "leaves no module"),
        (model, {"keep_on_device": "cpu"}, ac.OptionError, "True or False"),
        (Returns(X.to("meta")), {}, ac.TargetError, "<output> is on meta"),
        (Returns(cycle), {}, ac.ShapeError, "contains itself"),
    ]:
        with pytest.raises(error, match=text):
            recorded(subject, **options)
    with pytest.raises(ac.DTypeError, match="transforms"), ac.record(model):
        torch.vmap(model)(X)


def test_an_empty_recording_warns_and_is_not_saved(model, tmp_path):
    with pytest.warns(RuntimeWarning, match="nothing was recorded"), ac.record(model) as empty:
        pass
    with pytest.raises(ac.FormatError, match="empty"):
        empty.save(tmp_path / "a.safetensors")


def test_saving_and_pickling_keep_values_and_order(model, tmp_path):
    activations, path = recorded(model), tmp_path / "port.safetensors"
    activations.save(path)
    assert listed(path) == NAMES
    (tmp_path / "usual").touch()
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
    for again in (safetensors.numpy.load_file(path), pickle.loads(pickle.dumps(activations))):
        for name in NAMES:
            np.testing.assert_array_equal(again[name], activations[name])
    assert list(again) == NAMES
    assert [row.name for row in ac.diff_all(activations, path).rows] == NAMES


def test_a_failed_save_leaves_the_old_file(model, tmp_path):
    path = tmp_path / "port.safetensors"
    path.write_bytes(b"old")
    with pytest.raises(ac.DTypeError, match="complex128"):
        recorded(Returns(X.to(torch.complex128))).save(path)
    with pytest.raises(ac.OptionError, match="end it in"):
        recorded(model).save(tmp_path / "port.pt")
    activations, limits = recorded(model), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            activations.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == [path.name]
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize(
    "order",
    [
        None,
        "{",
        "[]",
        pytest.param("[" * 100_000, id="deep"),
        json.dumps({"version": 2, "names": ["h.10", "h.2"]}),
        json.dumps({"version": 1, "names": ["h.10"]}),
        json.dumps({"version": 1, "names": ["h.10", "h.10", "h.2"]}),
        json.dumps({"version": 1, "names": ["h.10", 2]}),
    ],
)
def test_a_file_with_no_usable_order_sorts_naturally(tmp_path, order):
    path, tensors = tmp_path / "a.safetensors", {"h.10": np.zeros(1), "h.2": np.zeros(1)}
    safetensors.numpy.save_file(tensors, path, order and {"akg_compare.order": order})
    assert listed(path) == ["h.2", "h.10"]
