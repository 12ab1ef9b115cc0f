"""Versioned rows and keys, and the kernels that read and write them."""
