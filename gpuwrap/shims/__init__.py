"""Shims: scripts that have the names of the runtimes, and pass their calls to gpuwrap."""
