"""A seeded soak: a stream of jobs on one node, under kills, stops and faults. See docs/proof.md."""
