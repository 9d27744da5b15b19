"""The Sphinx configuration. `make docs` builds the manual and the API reference, and fails on any warning."""

import nin_keras

project, version = "nin_keras", nin_keras.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
default_role = "code"  # docstrings put code in single backticks
myst_heading_anchors = 3
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
