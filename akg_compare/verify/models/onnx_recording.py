"""Capturing what each module of a model computes in its ONNX export."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from akg_compare import versions
from akg_compare.api.extension import Array, readable
from akg_compare.errors import DTypeError, OptionError, ShapeError, TargetError, warn
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import UNPLACED
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.models.recording import ROOT, Recording, module_of, select
from akg_compare.verify.text import counted, printable, some

if TYPE_CHECKING:
    import onnx


def record_onnx(
    path: str | os.PathLike[str],
    inputs: object,
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
) -> Recording:
    """Run a torch model's ONNX export in ONNX Runtime, and capture what each module returns.

    The names are those that `record` gives the source's modules, so `diff_all` and `assert_close`
    compare the two recordings. Their verdict says which modules the export has no value for.

    `inputs` is a dict by the graph's input names, a tuple in their order, or one array or tensor.
    `include` and `exclude` are globs of module names. It needs the `onnxruntime` extra.

    >>> import torch
    >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU()), torch.ones(2, 4)
    >>> _ = torch.onnx.export(model, (x,), "model.onnx", dynamo=False)
    >>> list(ac.record_onnx("model.onnx", x))
    ['0', '1', '<output>']
    """
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"path is a {type(path).__name__}; pass the name of an .onnx file")
    if not (text := os.fsdecode(path)) or "\0" in text:
        raise OptionError(f"path is {path!r}, which is no path; name an .onnx file")
    _require_libraries()
    import torch

    from akg_compare.verify.formats.onnx.calls import module_outputs
    from akg_compare.verify.formats.onnx.reader import load_model

    model = load_model(source := SourceFile(Path(text)))
    feeds = _feeds(model.graph, inputs)
    if not (values := module_outputs(model.graph)):
        cause = "has no module names in its nodes, so only its outputs could be recorded"
        fix = "export it again with torch.onnx.export, and record it before any tool strips them"
        warn(printable(f"{text} {cause}; {fix}"), RuntimeWarning)
    for place, name in enumerate(outputs := [each.name for each in model.graph.output]):
        key = f"{UNPLACED}{place}" if name.isdigit() or outputs.count(name) > 1 else f":{name}"
        values[ROOT + key * (len(outputs) > 1)] = name
    chosen = dict(select(dict.fromkeys(map(module_of, values)), include, exclude))
    values = {name: value for name, value in values.items() if module_of(name) in chosen}
    results = _run(model, source, feeds, [*dict.fromkeys(values.values())])
    tensors = {}
    for name, value in values.items():
        is_list = isinstance(results[value], list)
        for place, part in enumerate(results[value] if is_list else [results[value]]):
            if isinstance(part, np.ndarray) and part.dtype.kind in "biufc":
                key = f"{'.' if ':' in name else UNPLACED}{place}" * is_list
                tensors[name + key] = torch.tensor(part)
            elif part is not None:
                cause = f"{printable(name)} of {text} is no tensor of numbers"
                raise DTypeError(f"{cause}; leave its module out with exclude=")
    recording = Recording(tensors)
    recording._is_export = True
    return recording


def _require_libraries() -> None:
    # Its newer releases report on each model to their maker, unless this is set at their import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for name in ("onnxruntime", "onnx", "torch"):
        try:
            importlib.import_module(name)
        except ModuleNotFoundError:
            fix = 'in akg-compare\'s folder, run `pip install ".[onnxruntime]"`'
            raise TargetError(f"record_onnx needs the {name} package; {fix}") from None
        versions.require(name, "record_onnx")


def _feeds(graph: onnx.GraphProto, inputs: object) -> dict[str, np.ndarray]:
    declared = {each.name: each.type.tensor_type for each in graph.input}
    stored = {each.name for each in graph.initializer}
    needed = [name for name in declared if name not in stored]
    takes = f"the graph takes {printable(some(needed, 10)) or 'none'}"
    if not isinstance(inputs, Mapping):
        given = inputs if isinstance(inputs, tuple | list) else [inputs]
        if len(given) != len(needed):
            cause = f"inputs has {counted(len(given), 'item')}, and {takes}"
            raise OptionError(f"{cause}; pass an array for each, in a tuple or a dict")
        inputs = dict(zip(needed, given, strict=True))
    if unknown := [repr(name) for name in inputs if name not in declared]:
        raise OptionError(f"inputs has {some(unknown)}, but {takes}; rename or drop the others")
    if missing := [repr(name) for name in needed if name not in inputs]:
        raise OptionError(f"inputs lacks {some(missing)}; {takes}, so pass each of them")
    return {name: _feed(f"input {name!r}", inputs[name], declared[name]) for name in inputs}


def _feed(title: str, given: Leaf, declared: onnx.TypeProto.Tensor) -> np.ndarray:
    import onnx
    import torch

    if declared.elem_type not in onnx.helper.get_all_tensor_dtypes():
        raise DTypeError(f"{title} is no tensor in the graph; export the model with tensors only")
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    if isinstance(given, bool | int | float) and np.result_type(given, dtype) == dtype:
        given = np.array(given, dtype)
    if not hasattr(given, "__array__"):
        raise DTypeError(f"{title} is a {type(given).__name__}; pass an array or a tensor")
    if not isinstance(given, torch.Tensor):
        given = np.asarray(given)
    # A cast here would give the export other values than its source had.
    if (own := str(given.dtype).removeprefix("torch.")) != dtype.name:
        raise DTypeError(f"{title} has the dtype {own}, and the graph takes {dtype}; convert it")
    sizes = [n.dim_value if n.dim_value > 0 else n.dim_param or "?" for n in declared.shape.dim]
    shape = tuple(given.shape)
    if declared.HasField("shape") and (
        len(sizes) != len(shape)
        or any(isinstance(n, int) and n != m for n, m in zip(sizes, shape, strict=True))
    ):
        cause = f"{title} has the shape {shape}, and the graph takes {tuple(sizes)}"
        raise ShapeError(f"{cause}; pass that shape, or export the model with dynamic axes")
    if dtype.isbuiltin != 1:
        cause = f"{title} has the dtype {dtype}, which ONNX Runtime does not take from NumPy"
        raise DTypeError(f"{cause}; export the model in float32 or float16")
    if isinstance(given, torch.Tensor):
        given = readable(given, title).numpy(force=True)
    return np.asarray(given, order="C")


def _run(
    model: onnx.ModelProto, source: SourceFile, feeds: dict[str, np.ndarray], values: list[str]
) -> dict[str, Array]:
    import onnxruntime

    from akg_compare.verify.formats.onnx.reader import locate_data

    outputs = {each.name for each in model.graph.output}
    for value in values:
        if value not in outputs:
            model.graph.output.add(name=value)
    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":
        onnxruntime.disable_telemetry_events()  # It may have been imported earlier.
    options = onnxruntime.SessionOptions()
    # Its own fusions would be judged in place of the export's nodes.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # The exception says the same.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", locate_data(model, source)
    )
    with _failing_as(source.error, "cannot be loaded by ONNX Runtime", "export it again"):
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    with _failing_as(OptionError, f"{source.path} fails on these inputs", "check their values"):
        return dict(zip(values, session.run(values, feeds), strict=True))


@contextlib.contextmanager
def _failing_as(kind: Callable[[str], Exception], cause: str, fix: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no other base in common.
        raise kind(f"{cause} ({printable(str(error).strip()[:600])}); {fix}") from None
