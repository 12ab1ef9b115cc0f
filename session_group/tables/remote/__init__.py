"""Tables whose base is held in a remote store. The owner of a group supplies the connection."""
