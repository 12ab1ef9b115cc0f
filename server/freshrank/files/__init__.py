"""Reads users' tables and request files."""
