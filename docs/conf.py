"""Sphinx's settings for the manual, which `make docs` builds."""

project = "akg-compare"
html_title = project
html_theme = "furo"
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx_argparse_cli"]

# Links to headings are written as GitHub spells them, so the pages read there too.
myst_heading_anchors = 4
# Docstrings put code in single backticks.
default_role = "code"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
templates_path = ["templates"]
exclude_patterns = ["templates"]
