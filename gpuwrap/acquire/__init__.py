"""From wants to leases. `core.acquire` is the only maker of leases, for every way in.

`want` says what is asked for, `resolution` finds the cards that could serve it, `wait` is the
queue's loop, and `attempt` is one try under the lock.
"""
