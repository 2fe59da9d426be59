"""The result of a comparison as HTML that needs no other file."""

from akg_compare.verify.models.page.rendering import render_embedded, render_page

__all__ = ["render_embedded", "render_page"]
