"""The weights that transformers leaves out of a folder because they are tied to others."""

import re
from collections.abc import Collection

from akg_compare.verify.formats.source import Json

# A stored name, and those that may be tied to it. `\1` is its first group.
_Ties = tuple[tuple[str, str], ...]
_ALWAYS: _Ties = (
    (r"(.*\.|)shared\.weight", r"\1encoder.embed_tokens.weight \1decoder.embed_tokens.weight"),
)
_WITH_THE_HEAD: _Ties = (
    (r"(.*\.|)(shared|wte|embed_tokens)\.weight", "lm_head.weight"),
    (r"language_model\.model\.embed_tokens\.weight", "language_model.lm_head.weight"),
    (r"model\.decoder\.embed_tokens\.weight", "proj_out.weight"),
    (r"transformer\.word_embeddings\.weight|backbone\.embeddings?\.weight", "lm_head.weight"),
    (r".*\.embed_in\.weight", "embed_out.weight lm_head.weight"),
    (r".*\.embeddings\.tok_embeddings\.weight", "decoder.weight"),
    (
        r".*\.embeddings\.word_embeddings\.weight",
        "cls.predictions.decoder.weight predictions.decoder.weight lm_head.decoder.weight "
        "vocab_projector.weight generator_lm_head.weight",
    ),
    (r"(cls\.predictions|predictions|lm_head)\.bias", r"\1.decoder.bias"),
)
# Where a model of several parts keeps the settings of the one that writes text.
_TEXT_PARTS = ("text_config", "llm_config", "language_config", "decoder", "generator")
_WORDS = ("shared", "wte", "embed", "predictions.bias", "lm_head.bias")


def tied_by_config(content: dict[str, Json], names: Collection[str | None]) -> dict[str, str]:
    """Return the usual aliases of these names, if a model's config.json ties them."""
    # Before version 5, transformers left the setting out when it was true.
    parts = (part for part in (content, *map(content.get, _TEXT_PARTS)) if isinstance(part, dict))
    said = [part["tie_word_embeddings"] for part in parts if "tie_word_embeddings" in part]
    is_tied = all(said) if said else "model_type" in content
    likely = [name for name in names if name and any(word in name for word in _WORDS)]
    aliases: dict[str, str] = {}
    for pattern, tied in _ALWAYS + (_WITH_THE_HEAD if is_tied else ()):
        # Of several embeddings, as in a model of speech and text, none is guessed at.
        found = [match for name in likely if (match := re.fullmatch(pattern, name))]
        if len(found) == 1:
            aliases = dict.fromkeys(found[0].expand(tied).split(), found[0][0]) | aliases
    return {name: kept for name, kept in aliases.items() if name not in names}
