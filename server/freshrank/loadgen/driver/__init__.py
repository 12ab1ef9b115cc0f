"""The child processes that run LoadGen and send its requests."""
