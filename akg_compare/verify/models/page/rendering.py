"""Puts a result's data, the styles and the scripts into one page."""

import base64
import functools
import hashlib
import json
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from akg_compare.verify.models.outcome import STATUSES, Comparison, Row, by_snr
from akg_compare.verify.models.page import content
from akg_compare.verify.tensors.report import format_error
from akg_compare.verify.text import JsonObject, printable

_FOLDER = Path(__file__).parent
_SCRIPTS = ("common.js", "chart.js", "pictures.js", "table.js", "main.js")
PLAIN_ROWS, _LISTED = 20, 1000
# How the headings of the notes that stand out begin, and the notes that are folded at the end.
_GAPS = ("not ", "settings", "warning")
_FOLDED = ("matched", "tied", "skipped entries", "read", "skipped")


def render_page(result: Comparison) -> str:
    """Return the whole page. The worst tensors are read once more, for their pictures."""
    return _render("page.html", _fields(result))


def render_embedded(result: Comparison) -> str:
    """Return the page in a frame of its own, and the worst rows for a viewer that drops frames."""
    fields = _fields(result)
    return _render("embedded.html", fields | {"page": _render("page.html", fields)})


def render_other(template: Path, script: Path, fields: JsonObject, data: JsonObject) -> str:
    """Fill a template that extends page.html, for a script that uses its table."""
    parts, notes = _parts(data, "common.js", "table.js", script), _notes(fields["notes"], {})
    return _templates().from_string(template.read_text("utf-8")).render(fields | parts | notes)


def _render(template: str, fields: JsonObject) -> str:
    return _templates().get_template(template).render(fields)


def _fields(result: Comparison) -> JsonObject:
    worst_first = result.sorted("worst")
    if any("min_snr" in row.gates or "min_cosine" in row.gates for row in worst_first):
        # These gates do not look at the largest error.
        ranks = [*STATUSES]
        worst_first.sort(key=lambda row: (ranks.index(row.status), by_snr(row)))
    fields = {
        "ok": result.ok,
        "summary": result.summary(),
        "sides": result.sides,
        "figures": _figures(result),
        "share": result.share_compared,
        "titles": ("tensor", "status", "SNR dB", "max abs", "why it fails"),
        "worst": [*map(_plain_cells, worst_first[:PLAIN_ROWS])],
        "count": len(result.rows),
    }
    notes = _notes(result.notes(), result._lists())
    return fields | notes | _parts(content.of(result, worst_first), *_SCRIPTS)


def _plain_cells(row: Row) -> tuple[str, ...]:
    found = row.report
    figures = ("", "") if found is None else (f"{found.snr_db:.2f}", format_error(found.max_abs))
    return row.name, row.status, *figures, "; ".join(row.problems)


def _figures(result: Comparison) -> dict[str, str]:
    reports = ((row.report, row.name) for row in result.rows)
    ratios = [(n.snr_db, name) for n, name in reports if n is not None and n.max_abs]
    if not ratios:
        return {}
    snr, name = min(ratios)
    return {"lowest SNR": f"{snr:.2f} dB, in {name or 'the tensor'}"}


def _notes(notes: dict[str, str], lists: dict[str, list[str]]) -> JsonObject:
    """Return the notes that go under the verdict, and the lines of those that are folded."""
    counts = {name: f"{len(lines):,}" for name, lines in lists.items() if lines}
    if "matched" in counts:
        counts["matched"] = notes["matched"]
    folded = {f"{name} ({count})": lists[name] for name, count in counts.items()}
    folded |= {name: [notes[name]] for name in _FOLDED if name in notes and not lists.get(name)}
    return {
        "notes": {name: text for name, text in notes.items() if name not in _FOLDED},
        "gaps": {name: text for name, text in notes.items() if name.startswith(_GAPS)},
        "folded": folded,
        "listed": _LISTED,
    }


def _parts(data: JsonObject, *scripts: str | Path) -> dict[str, str]:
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
    environment.filters.update(printable=printable, digest=_digest)
    return environment


def _text_of(*names: str | Path) -> str:
    return "".join((_FOLDER / name).read_text("utf-8") for name in names)


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
