"""Sweeps: a benchmark for each point of a grid of settings, and the choice of the best point."""
