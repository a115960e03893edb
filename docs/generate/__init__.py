"""Writes the parts of the manual that come from the code: `python -m docs.generate`."""

import pathlib

DOCS = pathlib.Path(__file__).parents[1]
