"""The panels of notebooks/explore.ipynb."""

from labutils.explorer.app import Explorer

__all__ = ["Explorer"]
