"""How a session runs one batch: bind the inputs, look up rows, run the dense graph and answer."""
