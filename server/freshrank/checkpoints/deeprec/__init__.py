"""Publishes the checkpoints that a DeepRec trainer saves."""
