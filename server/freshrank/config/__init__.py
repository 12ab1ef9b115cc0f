"""Settings of the server and of each model, as flags, files and other servers' configurations give them."""
