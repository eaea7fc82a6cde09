"""Find a lease's container again, and tell whether it has ended."""
