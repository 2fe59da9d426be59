"""The weights of an ONNX model: its initializers, and the tensors that its nodes hold."""

import functools
import math
import os
import re
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from akg_compare.verify.formats.onnx.scales import scalings_in
from akg_compare.verify.formats.onnx.settings import settings_of, unknown_fields
from akg_compare.verify.formats.onnx.tensors import Decoder, Proto
from akg_compare.verify.formats.onnx.wiring import dequantized_use, output_of, uses_in
from akg_compare.verify.formats.source import SourceFile, as_text
from akg_compare.verify.formats.tensors import Listing, StoredTensor

MAX_BYTES = 2**31 - 1  # Protobuf's
# A constant with more elements than its dtype has here, or else than one, is taken for a weight.
_MAX_CONSTANT_SIZE = dict.fromkeys(("int64", "int32", "bool"), 64)
# What exporters and optimisers call a constant that they have made an initializer of.
_GENERATED_NAME = re.compile(r"(val|const\w*)_+\d+|onnx::\w+|/.*_output_\d+")
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
# A string this long is no option of an operator, but something like a compiled model.
_BLOB_BYTES = 1024
_CLASSIC_ML = "ai.onnx.ml"


def load_model(source: SourceFile) -> onnx.ModelProto:
    """Return the model with the weights that are inside the file, and no external data."""
    if source.size > MAX_BYTES:
        raise source.damaged("an ONNX", f"it is over the format's {MAX_BYTES:,} bytes")
    with source.open() as file, source.parsing("an ONNX", DecodeError):
        model = onnx.load_model(file, "protobuf", load_external_data=False)
    if not model.HasField("graph"):
        raise source.damaged("an ONNX", "it has no graph")
    return model


def list_onnx(source: SourceFile) -> Listing:
    """Return the weights in the file's order."""
    model = load_model(source)
    decoder, listing, small = Decoder(source), Listing({}), set()
    # torch.export lists the parameters and buffers.
    signature = "".join(as_text(n.value) for n in model.graph.metadata_props if n.key == _SIGNATURE)
    declared = set(re.findall("target='([^']*)'", signature))
    for name, proto, is_constant in _in_model(model):
        if name in listing.tensors:
            raise source.error(f"holds two tensors named {name!r}; export it again")
        listing.tensors[name] = tensor = decoder.decode(proto)
        is_own = (
            is_constant or _GENERATED_NAME.fullmatch(name) or (declared and name not in declared)
        )
        if is_own and _is_small(tensor) and not name.endswith(("_scale", "_zero_point")):
            small.add(name)
    listing.parts = [*decoder.files]
    listing.scalings = scalings_in(model.graph, listing.tensors)
    for scaling in listing.scalings.values():
        if not isinstance(scaling, str):
            small -= {*scaling.scales, scaling.zero_point}
    listing.settings = settings_of(model)
    listing.unread = unknown_fields(model) | decoder.unused()
    for use in uses_in(model.graph):
        restored = dequantized_use(use)
        listing.uses += [use] if restored.name in listing.tensors else [use, restored]
        if use.inputs_first is not None:
            small.discard(use.name)
    # TorchScript stores equal parameters once.
    for node in model.graph.node:
        if node.op_type == "Identity" and len(node.input) == len(node.output) == 1:
            name, target = as_text(node.output[0]), as_text(node.input[0])
            if target in listing.tensors and name not in listing.tensors:
                listing.aliases[name] = target

    # The graph's own axes, sizes and factors, which no other format has.
    extras = [name for name in listing.tensors if name in small and name not in listing.unread]
    listing.as_source = functools.partial(listing.without, [*filter(None, extras)], "constant")
    return listing


def locate_data(model: onnx.ModelProto, source: SourceFile) -> str:
    """Point the tensors at the real files of their external data, and return those files' folder.

    A hub's cache holds links, which ONNX Runtime does not follow for a model in memory.
    """
    entries = (n for _, proto, _ in _in_model(model) for n in getattr(proto, "external_data", ()))
    places = [entry for entry in entries if entry.key == "location"]
    names = {as_text(place.value) for place in places}
    files = {n: SourceFile(source.path.parent / source.inside(n)).path.resolve() for n in names}
    folder = os.path.commonpath([n.parent for n in files.values() or [source.path.resolve()]])
    for place in places:
        place.value = os.path.relpath(files[as_text(place.value)], folder)
    return folder


def _is_small(tensor: object) -> bool:
    if not isinstance(tensor, StoredTensor):
        return False
    return math.prod(tensor.layout.shape) <= _MAX_CONSTANT_SIZE.get(tensor.stored_dtype, 1)


# A name, a dense or sparse tensor's proto, and whether it is the value of a constant.
# Protobuf bounds how deep the graphs nest.
_Found = Iterator[tuple[str, Proto, bool]]


def _in_model(model: onnx.ModelProto) -> _Found:
    yield from _in_graph(model.graph, "")
    for function in model.functions:
        name = ":".join(as_text(n) for n in (function.domain, function.name, function.overload))
        prefix = f"{name.strip(':')}/"
        yield from _in_nodes(function.node, prefix)
        for default in function.attribute_proto:
            yield from _in_attribute(default, prefix + as_text(default.name), False, False)
    for number, step in enumerate(model.training_info):
        for part in ("initialization", "algorithm"):
            yield from _in_graph(getattr(step, part), f"training_info.{number}/{part}/")


def _in_graph(graph: onnx.GraphProto, prefix: str) -> _Found:
    for dense in graph.initializer:
        yield prefix + as_text(dense.name), dense, False
    for sparse in graph.sparse_initializer:
        yield prefix + as_text(sparse.values.name), sparse, False
    yield from _in_nodes(graph.node, prefix)


def _in_nodes(nodes: Iterable[onnx.NodeProto], prefix: str) -> _Found:
    for node in nodes:
        output, is_constant = prefix + as_text(output_of(node)), node.op_type == "Constant"
        for attribute in node.attribute:
            name = output if is_constant else f"{output}/{as_text(attribute.name)}"
            yield from _in_attribute(attribute, name, is_constant, node.domain == _CLASSIC_ML)


def _in_attribute(held: onnx.AttributeProto, name: str, is_constant: bool, is_ml: bool) -> _Found:
    for field in ("t", "sparse_tensor"):
        if held.HasField(field):
            yield name, getattr(held, field), is_constant or held.name == "value"
    for number, tensor in enumerate([*held.tensors, *held.sparse_tensors]):
        yield f"{name}.{number}", tensor, False
    if held.HasField("g"):
        yield from _in_graph(held.g, f"{name}/")
    for number, graph in enumerate(held.graphs):
        yield from _in_graph(graph, f"{name}.{number}/")
    # Trees and linear models keep their weights in lists. Elsewhere, integers are options.
    values: list[np.ndarray] = [np.array(held.floats, np.float32)] if held.floats else []
    strings = functools.partial(onnx.TensorProto, data_type=onnx.TensorProto.STRING)
    if is_constant or is_ml:
        values += [np.array(held.ints, np.int64)] if held.ints else []
        values += [np.array(held.f, np.float32)] if held.HasField("f") else []
        values += [np.array(held.i, np.int64)] if held.HasField("i") else []
        if held.strings:
            yield name, strings(dims=[len(held.strings)], string_data=held.strings), True
    if len(text := held.s) > (0 if is_constant else _BLOB_BYTES):
        yield name, strings(string_data=[text]), True
    for array in values:
        yield name, onnx.numpy_helper.from_array(array), not is_ml
