"""What Freshrank's processes need from the system: ports, logs, interpreter settings and child processes."""
