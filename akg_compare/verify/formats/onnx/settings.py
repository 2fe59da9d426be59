"""What an ONNX model holds beside its tensors: its graph, its metadata, and fields not known."""

import hashlib
from collections.abc import Iterator

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import ModelProto

from akg_compare.verify.formats.source import Json
from akg_compare.verify.formats.tensors import Unread

# These change no result. Tensors are compared as rows, and the model's metadata by its keys.
_IGNORED = {"doc_string", "metadata_props", "value_info", "initializer", "sparse_initializer"}
_IGNORED |= {"ir_version", "producer_name", "producer_version", "opset_import", "model_version"}
_IGNORED |= {"t", "tensors", "sparse_tensor", "sparse_tensors", "floats"}


def settings_of(model: ModelProto) -> dict[str, Json]:
    """Return the metadata, and a hash of the operators with their attributes and wiring."""
    digest = hashlib.sha256(repr([*_structure(model, {})]).encode()).hexdigest()
    settings: dict[str, Json] = {f"metadata.{n.key}": n.value for n in model.metadata_props}
    settings |= {f"opset.{n.domain or 'ai.onnx'}": n.version for n in model.opset_import}
    settings["model_version"] = model.model_version
    return settings | {"graph": f"{len(model.graph.node):,} nodes, {digest[:12]}"}


def _structure(message: Message, numbers: dict[str, int]) -> Iterator[object]:
    """The values between nodes are numbered, since their names and those of nodes are arbitrary."""
    kind = message.DESCRIPTOR.name
    for field, value in message.ListFields():
        if field.name in _IGNORED or (field.name == "name" and kind in ("NodeProto", "GraphProto")):
            continue
        yield field.name
        if field.message_type:
            parts = [value] if hasattr(value, "ListFields") else value
            if field.name == "attribute":
                parts = sorted(parts, key=lambda each: str(each.name))
            yield from ([*_structure(each, numbers)] for each in parts)
        elif kind == "NodeProto" and field.name == "input":
            yield [numbers.get(name, name) for name in value]
        elif kind == "NodeProto" and field.name == "output" and message.op_type != "Constant":
            yield [name and numbers.setdefault(name, len(numbers)) for name in value]
        else:
            yield value, numbers.get(value) if field.name == "name" else None


def unknown_fields(model: ModelProto) -> dict[str, Unread]:
    """Return the fields that the installed library has no name for, as one entry."""
    if not (found := [*_unknown(model)]):
        return {}
    kind = "not in this version of the onnx package"
    return {"unknown_fields": Unread(kind, hashlib.sha256(repr(found).encode()).digest())}


def _unknown(message: Message) -> Iterator[object]:
    if fields := _plain(UnknownFieldSet(message)):
        yield message.DESCRIPTOR.name, fields
    # ListFields would copy a tensor's data.
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            parts = getattr(message, field.name)
            if hasattr(parts, "ListFields"):
                parts = [parts] * message.HasField(field.name)
            for each in parts:
                yield from _unknown(each)


def _plain(fields: UnknownFieldSet) -> object:
    is_group = isinstance(fields, UnknownFieldSet)
    return [(n.field_number, _plain(n.data)) for n in fields] if is_group else fields
