"""The processor: the one process that holds models, follows their versions and runs requests."""
