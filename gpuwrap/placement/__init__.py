"""Who gets which cards. Everything in this package is a pure function of its arguments.

`matching` works a request out against a pool, `queue` decides who is served now, and `choice` picks
among the cards that are free for them.
"""
