"""Gateways: processes that take requests on the shared ports and pass them to the processor."""
