"""The findings as one page, with the styles and the table of the page of `diff`."""

from pathlib import Path

from akg_compare.verify.check.findings import STATUSES, Findings
from akg_compare.verify.check.table import NUMBER_COLUMNS, cells_of, titles_of
from akg_compare.verify.models.page.rendering import PLAIN_ROWS, render_other

_FOLDER = Path(__file__).parent
# How a click on a title sorts.
_ORDERS = dict.fromkeys(NUMBER_COLUMNS, "highest")
_ORDERS |= {"min": "lowest", "tensor": "position", "status": "status"}


def render_page(findings: Findings) -> str:
    titles, worst_first = titles_of(findings), findings.worst_first()
    cells = [cells_of(row, findings) for row in findings.rows]
    lines = ("\t".join(each) for each in cells)
    data = {
        "columns": [{"title": title, "worst": _ORDERS.get(title, "text")} for title in titles],
        "statuses": [*STATUSES],
        "rows": [f"{row.ok:d}\t{line}\n" for row, line in zip(findings.rows, lines, strict=True)],
        "worstFirst": worst_first,
    }
    fields = {
        "ok": findings.ok,
        "summary": findings.summary(),
        "notes": findings.notes(),
        "path": str(findings.path),
        "titles": titles,
        "count": len(cells),
        "worst": [cells[position] for position in worst_first[:PLAIN_ROWS]],
    }
    return render_other(_FOLDER / "check.html", _FOLDER / "check.js", fields, data)
