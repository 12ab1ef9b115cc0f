"""Feature sets: raw input values that the server stores under a key, so that callers can send the key alone."""
