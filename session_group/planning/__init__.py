"""Turns an export into a plan: tries the model on sample requests, rewrites it and checks each rewrite."""
