"""Giving a GGUF model's tensors the names, and the form, that they have in its source."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import gguf

from akg_compare.verify.formats.gguf.conversions import CONVERSIONS, undone, unstacked
from akg_compare.verify.formats.gguf.header import Header
from akg_compare.verify.formats.settings import Float32
from akg_compare.verify.formats.source import Json
from akg_compare.verify.formats.tensors import (
    FileTensor,
    Listing,
    StoredTensor,
    Tensors,
    Unread,
    in_natural_order,
)

MAX_BLOCKS = 1024
MAX_EXPERTS = 200_000  # in all tensors
_ARCHITECTURES = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
# A word that holds a whole model, with any words before it.
_WRAPPER = re.compile(
    r"(?:[A-Za-z_]\w*\.)*?"
    r"(?:module|_orig_mod|base_model|language_model|model|transformer|bert|distilbert|roberta)\."
)
# A base model lacks the prefix that the table has.
_PREFIXES = "", "model.", "transformer."
_EXPERT = re.compile(r"(.*\.experts)\.[0-9]+(\..*)")
_COPY = re.compile(r"\b(?:en|de)coder\.embed_tokens\.weight$")  # T5's
_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}
_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
_ADDED = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_BLOCK = re.compile(r"\bblk\.([0-9]{1,9})\.")
# The keys that the converter copies from config.json, and that no tensor's shape gives away.
_COPIED = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "rope_scaling.factor",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "expert_used_count": "num_experts_per_tok",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}


def as_source(header: Header, listing: Listing, names: Collection[str]) -> Listing:
    """Return the listing with those of the other side's `names` that the converter changed."""
    architecture = str(header.values.get("general.architecture", ""))[:256]
    left = {name: tensor for name, tensor in listing.tensors.items() if name and name not in names}
    # The shortest name that leads to a tensor is the likeliest.
    wanted = sorted((n for n in names if n and n not in listing.tensors), key=lambda n: (len(n), n))
    if not wanted:
        return listing
    if architecture not in _ARCHITECTURES:
        cause = f"the gguf package has no names for the architecture {architecture!r}"
        warning = f"{cause}, so its conversion is unknown and nothing was renamed or undone"
        return replace(listing, warnings=[*listing.warnings, *[warning] * bool(left)])

    table, claims = _table(architecture, left), dict[str, list[str]]()
    for name in wanted:
        for stored in _stored_names(name, table):
            if stored in listing.tensors:
                claims.setdefault(stored, []).append(name)
                break
    metadata = {key.removeprefix(f"{architecture}."): n for key, n in header.values.items()}
    tensors: Tensors = {name: n for name, n in listing.tensors.items() if name not in left}
    result = replace(
        listing, tensors=tensors, aliases={}, passed_over={}, warnings=[*listing.warnings]
    )
    result.settings = listing.settings | _as_config(architecture, metadata, listing.tensors)
    for stored, tensor in left.items():
        if stored in claims:
            # The embedding goes by its own name, if the other side has that and the head's.
            name = min(claims[stored], key=lambda each: _OUTPUT in _stored_names(each, table))
            for own, part in _experts(name, tensor, MAX_EXPERTS - len(tensors)):
                if own in tensors or own in left:
                    raise header.source.damaged("a GGUF", f"it holds a second {own!r}")
                tensors[own] = undone(part, own, architecture, _heads(metadata, stored))
        elif stored in _ADDED:
            result.passed_over[stored] = "added by the converter"
        else:
            tensors[stored] = tensor
    result.aliases = _ties(claims.get(_EMBEDDING, []), tensors, table)
    result.tensors = in_natural_order(tensors)
    if claims and architecture not in CONVERSIONS:
        result.warnings.append(
            f"the conversion of the architecture {architecture!r} is unknown, so a tensor may "
            "differ only because the converter rearranged it"
        )
        # Equal tensors prove nothing either: the converter may have had to rearrange them.
        result.unread = listing.unread | {"conversion": Unread(f"unknown for {architecture!r}")}
    return result


def _as_config(architecture: str, metadata: dict[str, Json], stored: Tensors) -> dict[str, Json]:
    """Return metadata under the names that it has in the source's config.json."""
    settings: dict[str, Json] = {}
    if architecture in CONVERSIONS and "rope.freq_base" in metadata:
        # Llama 3's and Phi's scaling become tensors, so only its presence can be told.
        is_scaled = metadata.get("rope.scaling.type", "none") != "none" or stored.keys() & _ADDED
        settings["rope_scaling"] = "{...}" if is_scaled else None
    for key, name in _COPIED.items() if architecture in CONVERSIONS else ():
        value = metadata.get(key)
        if isinstance(value, list) and len({*value}) == 1:
            value = value[0]
        # The converter shortens RoBERTa's context with its positions.
        if value is not None and (architecture, key) != ("bert", "context_length"):
            settings[name] = Float32(value) if isinstance(value, float) else value
    return settings | {f"text_config.{name}": value for name, value in settings.items()}


def _heads(metadata: dict[str, Json], stored: str) -> dict[str, int]:
    """Return the counts of heads in a tensor's block. A malformed one is 0."""
    counts, block = {}, _BLOCK.search(stored)
    for key in metadata.keys() & {"attention.head_count", "attention.head_count_kv"}:
        count = metadata[key]
        if isinstance(count, list) and block and int(block[1]) < len(count):
            count = count[int(block[1])]
        counts[key] = count if isinstance(count, int) else 0
    return counts


def _table(architecture: str, stored: Collection[str]) -> gguf.TensorNameMap:
    # The names give the count of blocks: the metadata leaves out those of T5's decoder.
    numbers = map(_BLOCK.search, stored)
    count = max((int(found[1]) + 1 for found in numbers if found), default=0)

    # Some architectures write to this attribute, which would change the tables of later files.
    own = {"block_mappings_cfg": dict(gguf.TensorNameMap.block_mappings_cfg)}
    table = type("Table", (gguf.TensorNameMap,), own)
    return table(_ARCHITECTURES[architecture], min(count, MAX_BLOCKS))


def _stored_names(name: str, table: gguf.TensorNameMap) -> Iterator[str]:
    """Yield what a GGUF file may call the tensor that has this name in its source."""
    stem, dot, ending = _EXPERT.sub(r"\1\2", name).rpartition(".")
    name = stem + dot + _OLD_ENDINGS.get(ending, ending)
    while True:
        found = [table.get_name(prefix + name, (".weight", ".bias")) for prefix in _PREFIXES]
        yield from filter(None, found)
        if _COPY.fullmatch(name):
            yield _EMBEDDING
        # A head that is not stored is the embedding. Gemma's table has no head.
        if _OUTPUT in found or name == "lm_head.weight":
            yield from (_OUTPUT, _EMBEDDING)
        if not (wrapper := _WRAPPER.match(name)):
            return
        name = name[wrapper.end() :]


def _ties(claims: list[str], tensors: Tensors, table: gguf.TensorNameMap) -> dict[str, str]:
    """Of the names that lead to the embedding, tie those that the converter stores only once."""
    embedding = next((name for name in claims if name in tensors), _EMBEDDING)
    return {
        name: embedding
        for name in claims
        if name not in tensors and (_OUTPUT in _stored_names(name, table) or _COPY.search(name))
    }


def _experts(name: str, tensor: FileTensor, limit: int) -> Iterator[tuple[str, FileTensor]]:
    """Yield every expert of a stack, also those that the other side lacks, or else the tensor."""
    expert = _EXPERT.fullmatch(name)
    if not (expert and isinstance(tensor, StoredTensor) and len(tensor.layout.shape) == 3):
        yield name, tensor
        return
    if not 0 < (count := tensor.layout.shape[0]) <= limit:
        cause = f"has a stack of {count:,} experts, and the limit is 1 to {MAX_EXPERTS:,} in all"
        raise tensor.source.error(f"{cause}; convert the model again")
    for index in range(count):
        yield f"{expert[1]}.{index}{expert[2]}", unstacked(tensor, index)
