"""Runs LoadGen's scenarios, and judges each run."""
