"""The transports. They decode, call the service and encode, and know nothing of any model's signature."""
