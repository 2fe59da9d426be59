"""`record_onnx` on models that torch exports on the spot, against torch's own hooks."""

import copy
import pickle
import sys

import numpy as np
import pytest

import akg_compare as ac

torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
EXPORTERS = [
    pytest.param(False, id="TorchScript"),
    pytest.param(True, id="dynamo", marks=pytest.mark.exhaustive),
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.LeakyReLU(0.5)
        self.plain = nn.Conv2d(2, 2, 1)
        self.down = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2))

    def forward(self, x):
        return self.relu(self.plain(self.relu(self.bn(self.conv(x)))) + self.down(x))


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        second = (x := self.linear(x)).sin()
        return x * 2, second


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.two, self.second = nn.Sequential(Block(), Block()), Two(), Two()
        self.drop, self.act, self.ln_1 = nn.Dropout(), nn.GELU(), nn.LayerNorm(4)
        self.h = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Tanh())])
        self.heads = nn.ModuleDict({"a": nn.Sequential(nn.Linear(4, 4))})

    def forward(self, x):
        a, b = self.two(self.layer(x))
        x = self.ln_1(self.act(self.act(self.drop(a) - b)))
        x = self.h[0](self.h[0](self.second(x)[1]))
        return {"y": self.heads["a"](x), "z": x.cos()}


class Wired(nn.Module):
    def __init__(self, run, **modules):
        super().__init__()
        self.run = run
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.run(self, *inputs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def trained(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_var.uniform_(1, 2)
            norm.bias.data.normal_()
    return model.eval()


def export(model, inputs, folder, dynamo=False, **options):
    if dynamo:
        pytest.importorskip("onnxscript")
    path = folder / "model.onnx"
    torch.onnx.export(model, inputs, path, dynamo=dynamo, verbose=False, **options)
    return path


def recorded(model, *inputs):
    with ac.record(model) as recording:
        model(*inputs)
    return recording


X = torch.linspace(-2, 2, 32).reshape(1, 2, 4, 4)


@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_a_right_export_passes_and_says_what_it_lacks(tmp_path, dynamo):
    model = trained(Model())
    expected, actual = recorded(model, X), ac.record_onnx(export(model, (X,), tmp_path, dynamo), X)
    result = ac.diff_all(actual, expected)
    assert result.ok, result
    lost = {"layer.0.conv", "layer.0.down.0", "layer.1.conv", "layer.1.down.0"}
    lost |= {"drop", "second"} | (set() if dynamo else {"layer.0.down", "layer.1.down"})
    assert [row.name for row in result.rows] == [n for n in expected if n not in lost]
    assert result.passed_over == dict.fromkeys(lost, "no value in the export")
    assert "the export has no value for layer.0.conv, layer.0.down.0, " in result.summary()
    # Without the source's help. The graph cannot show that `second` has another output.
    shared = [name for name in actual if name in expected and name != "second"]
    assert {"layer.1.relu#2", "act#2", "ln_1", "h.0.1#2", "layer"} <= {*shared}
    assert shared == [name for name in expected if name in shared]
    for name in shared:
        torch.testing.assert_close(actual[name], expected[name])
    assert ac.diff_all(expected, actual).ok
    ac.assert_close(pickle.loads(pickle.dumps(actual)), expected)
    paths = tmp_path / "actual.safetensors", tmp_path / "expected.safetensors"
    actual.save(paths[0])
    expected.save(paths[1])
    assert ac.diff_all(*paths).summary() == result.summary()


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize(
    ("changed", "found"),
    {
        "layer.0.conv": "layer.0.bn",
        "layer.1.down.1": "layer.1.down.1",
        "layer.1.plain": "layer.1.plain",
        "second.linear": "second.linear",
        "heads.a.0": "heads.a.0",
    }.items(),
)
def test_a_wrong_weight_is_found_at_its_module(tmp_path, dynamo, changed, found):
    wrong = copy.deepcopy(model := trained(Model()))
    wrong.get_submodule(changed).weight.data.mul_(-1.5)
    actual = ac.record_onnx(export(wrong, (X,), tmp_path, dynamo), X)
    result = ac.diff_all(actual, recorded(model, X))
    assert (result.verdict, result.first_divergence) == ("DIFFERENT", found)
    with pytest.raises(AssertionError, match=found):
        ac.assert_close(actual, recorded(model, X))


def conv():
    return nn.Conv2d(2, 2, 1)


# Each model, and the names that must be compared.
SHAPES = {
    "norms after both convolutions": lambda: (
        Wired(
            lambda m, x: (lambda a, b: m.q(b) * m.p(a))(m.a(x), m.b(x)),
            a=conv(),
            b=conv(),
            p=nn.BatchNorm2d(2),
            q=nn.BatchNorm2d(2),
        ),
        {"p", "q"},
    ),
    "a norm outside its convolution's parent": lambda: (
        nn.Sequential(nn.Sequential(nn.Tanh(), conv()), nn.BatchNorm2d(2)),
        {"0.0", "1"},
    ),
    "a module named as a second call": lambda: (
        Wired(lambda m, x: m.act_1(m.act(x)), act=nn.Tanh(), act_1=nn.Tanh()),
        {"act", "act_1"},
    ),
    "one encoder for two inputs": lambda: (
        Wired(lambda m, x: m.two(x)[0] + m.two(x.cos())[0], two=Two()),
        {"two", "two#2", "two.linear#2"},
    ),
    "a loop": lambda: (
        nn.Sequential(Wired(lambda m, x: m.f(m.f(m.f(x))), f=nn.Linear(4, 4))),
        {"0", "0.f", "0.f#2", "0.f#3"},
    ),
    "a shared module": lambda: (nn.Sequential(*[nn.Linear(4, 4)] * 2), {"0"}),
    "the last state of an LSTM": lambda: (
        Wired(lambda m, x: m.rnn(x[0])[1][0].sin(), rnn=nn.LSTM(4, 4)),
        {"rnn:1.0"},
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_names_that_the_graph_blurs(tmp_path, dynamo, shape):
    model, names = SHAPES[shape]()
    actual = ac.record_onnx(export(trained(model), (X,), tmp_path, dynamo), X)
    result = ac.diff_all(actual, recorded(model, X))
    assert result.ok, result
    assert {row.name for row in result.rows} >= {*names, "<output>"}


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: (x.cos(), m.f(x)),
        lambda m, x: (m.f(x), x.cos(), x.sin()),
        lambda m, x: (m.f(x), x.cos().flatten()),
        lambda m, x: m.f(x).flatten(),
        lambda m, x: m.f(x) + 1,
    ],
)
def test_no_wrong_output_passes(tmp_path, run):
    model = Wired(lambda m, x: (m.f(x), x.cos()), f=nn.Tanh())
    actual = ac.record_onnx(export(Wired(run, f=model.f), (X,), tmp_path), X)
    assert ac.diff_all(actual, recorded(model, X)).verdict == "DIFFERENT"


def test_another_prefix_fails_until_it_is_stripped(tmp_path):
    model = Two()
    actual = ac.record_onnx(export(Wired(lambda m, x: m.net(x), net=model), (X,), tmp_path), X)
    assert not ac.diff_all(actual, recorded(model, X)).ok
    result = ac.diff_all(actual, recorded(model, X), strip_prefix="net.")
    assert result.ok
    assert result.rows[0].name == "linear"


@pytest.fixture
def pair(tmp_path):
    model = Wired(lambda m, ids, x: m.table(ids) + x, table=nn.Embedding(5, 4))
    inputs = torch.tensor([1, 2]), torch.ones(2, 4)
    axes = {"ids": {0: "n"}, "x": {0: "n"}}
    path = export(model, inputs, tmp_path, input_names=["ids", "x"], dynamic_axes=axes)
    return path, model, *inputs


def test_forms_of_inputs_and_a_selection(pair):
    path, model, ids, x = pair
    for inputs in (ids, x), [ids.numpy(), x.T.contiguous().T], {"x": nn.Parameter(x), "ids": ids}:
        ac.assert_close(dict(ac.record_onnx(path, inputs)), dict(recorded(model, ids, x)))
    assert list(part := ac.record_onnx(path, (ids, x), include="t*")) == ["table"]
    assert not ac.diff_all(part, recorded(model, ids, x)).ok


def test_wrong_arguments(pair, monkeypatch):
    path, _, ids, x = pair
    for inputs, error, message in [
        (ids, ac.OptionError, "1 item, and the graph takes ids, x"),
        ({"ids": ids}, ac.OptionError, "lacks 'x'"),
        ({"ids": ids, "x": x, "mask": x}, ac.OptionError, "has 'mask', but"),
        (
            (ids, x.double()),
            ac.DTypeError,
            "'x' has the dtype float64, and the graph takes float32",
        ),
        ((ids, None), ac.DTypeError, "'x' is a NoneType"),
        ((ids, x[:, :3]), ac.ShapeError, r"shape \(2, 3\), and the graph takes \('n', 4\)"),
        ((ids + 9, x), ac.OptionError, "fails on these inputs"),
    ]:
        with pytest.raises(error, match=message):
            ac.record_onnx(path, inputs)
    with pytest.raises(ac.DTypeError, match="path is a Linear"):
        ac.record_onnx(nn.Linear(1, 1), x)
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(ac.FormatError, match="cut off"):
        ac.record_onnx(path, x)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ac.TargetError, match=r"pip install \".\[onnxruntime\]"):
        ac.record_onnx(path, x)


def test_external_data_as_a_hub_links_it(tmp_path):
    model, x = nn.Sequential(nn.Linear(32, 32)), np.ones((1, 32), "float32")
    path = export(model, (torch.tensor(x),), tmp_path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    expected = recorded(model, torch.tensor(x))
    ac.assert_close(ac.record_onnx(path, x), expected)
    (tmp_path / "blobs").mkdir()
    (folder := tmp_path / "snapshot").mkdir()
    for name in "model.onnx", "weights":
        (folder / name).symlink_to((tmp_path / name).rename(tmp_path / "blobs" / f"1{name}"))
    ac.assert_close(ac.record_onnx(folder / "model.onnx", x), expected)
    (folder / "weights").unlink()
    with pytest.raises(ac.FormatError, match="weights does not exist"):
        ac.record_onnx(folder / "model.onnx", x)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("second", "lost"), [(nn.Tanh, []), (lambda: nn.Linear(16, 16), ["0"])])
def test_a_quantised_export_has_no_integer_codes(tmp_path, second, lost):
    model = nn.Sequential(nn.Embedding(5, 16), second(), nn.Tanh(), nn.Linear(16, 4))
    path = export(model, (ids := torch.arange(4)[None],), tmp_path)
    quantize = pytest.importorskip("onnxruntime.quantization").quantize_dynamic
    # With all 8 bits, the sums saturate on a CPU that lacks VNNI.
    quantize(path, tmp_path / "int8.onnx", reduce_range=True)
    actual, expected = ac.record_onnx(tmp_path / "int8.onnx", ids), recorded(model, ids)
    ac.assert_close(dict(actual), {n: expected[n] for n in expected if n not in lost}, min_snr=25)


def test_a_graph_with_no_module_names(pair):
    path, model, *inputs = pair
    graph = onnx.load(path)
    for node in graph.graph.node:
        node.name = ""
    onnx.save(graph, path)
    with pytest.warns(RuntimeWarning, match="has no module names"):
        actual = ac.record_onnx(path, inputs)
    summary = ac.diff_all(actual, recorded(model, *inputs)).summary()
    assert summary == "OK: 1 tensor: 1 same; the export has no value for table"
