"""What stands behind the transports: one interface, served in the processor itself or across a gateway's link."""
