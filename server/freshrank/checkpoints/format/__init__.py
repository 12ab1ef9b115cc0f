"""The files that hold a version: commits and snapshots."""
