"""What every way in shares above the queue.

A way in builds a `context.Context`. `decide` then says whether a launch needs cards, and `run` gets
them and rewrites it. `start` does the same for containers that exist.
"""
