"""Freshrank, an online model server for recommendation rankers.

The names in `__all__` are public. Every submodule is private unless the manual names it.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
