"""From an export and its settings to a session group."""
