"""Writes versions, and compacts the history behind them."""
