"""Keeps the base of a model's tables in Valkey or Redis: the connection, `freshrank sync`, and a replica's side."""
