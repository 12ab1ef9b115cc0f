"""Lists a model's versions and gives the values of any of them."""
