"""What every way in shares above the queue.

A way in that reads lines or requests builds a `context.Context`. `decide` then says whether a
launch needs cards, and `run` gets them and rewrites it. `start` gets those of existing containers.
"""
