"""Freshrank's engine: plans, versioned tables and groups of sessions, with no network code.

Everything in this package is private to Freshrank and may change in any release.
"""

__all__: list[str] = []
