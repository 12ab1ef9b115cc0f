"""Comparing scores: a rewritten model with its export, and low precision with FP32."""
