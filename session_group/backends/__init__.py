"""The devices that run a dense graph. Only this package imports an inference runtime."""
