"""Puts a result's data, the styles and the scripts into one page."""

import base64
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from akg_compare.diffing.outcome import Outcome
from akg_compare.diffing.page import content
from akg_compare.diffing.report import format_error
from akg_compare.diffing.text import printable

_FOLDER = Path(__file__).parent
_SCRIPTS = ("common.js", "chart.js", "pictures.js", "table.js", "main.js")
_PLAIN_ROWS = 20


def render_page(result: Outcome) -> str:
    """Return the whole page. The worst tensors are read once more, for their pictures."""
    return _render("page.html", _fields(result))


def render_embedded(result: Outcome) -> str:
    """Return the page in a frame of its own, and the worst rows for a viewer that drops frames."""
    fields = _fields(result)
    return _render("embedded.html", fields | {"page": _render("page.html", fields)})


def render_other(template: Path, script: Path, fields: dict[str, Any], data: dict[str, Any]) -> str:
    """Fill a template that extends page.html, for a script that uses its table."""
    parts = _parts(data, "common.js", "table.js", script)
    return _templates().from_string(template.read_text("utf-8")).render(fields | parts)


def _render(template: str, fields: dict[str, Any]) -> str:
    return _templates().get_template(template).render(fields)


def _fields(result: Outcome) -> dict[str, Any]:
    worst_first = result.sorted("worst")
    return {
        "ok": result.ok,
        "summary": result.summary(),
        "sides": result.sides,
        "notes": result.notes(),
        "worst": worst_first[:_PLAIN_ROWS],
        "count": len(result.rows),
    } | _parts(content.of(result, worst_first), *_SCRIPTS)


def _parts(data: dict[str, Any], *scripts: str | Path) -> dict[str, str]:
    return {
        # With no "<" in it, nothing can end the script element or open a comment.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        "style": _text_of("page.css"),
        "script": _text_of(*scripts),
    }


@functools.cache
def _templates() -> Environment:
    loader = FileSystemLoader(_FOLDER)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters.update(printable=printable, figure=format_error, digest=_digest)
    return environment


def _text_of(*names: str | Path) -> str:
    return "".join((_FOLDER / name).read_text("utf-8") for name in names)


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
