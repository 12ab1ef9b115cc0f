"""Proves from a graph alone that each row of its outputs depends only on the same row of its inputs.

`proof.py` is the way in. It walks the graph with a `Value` (symbolic shape, and more) in place of each tensor, and
`rules/` says what each operator does to those. It reads constants, but no weight and no sample.
"""
