"""How long waiters and keepers pause, and how long they put up with trouble, in seconds.

Read these at the time of use, as `intervals.NAME`, so that a test can set them.
"""

RECHECK: float = 3
"""The first waiter tries again this often unprompted, since a stranger's exit or a keeper's death
sends no wake-up. Each waiter ahead adds as much again, with no ceiling: a try reads all the records
ahead, so with a ceiling a long queue would keep the lock busy by itself."""
NEIGHBOUR_CHECK: float = 30
"""A sleeping waiter checks this often that its files exist, and that those just ahead still run."""
CANCEL_FILE_CHECK: float = 1
"""The same in a pipeline, whose cancel file appears without any event."""
UNREAD_BY_UNSEEN: float = 10
"""A waiter that /proc does not show counts as stopped once its FIFO has been unread this long."""
UNREAD_BY_RUNNING: float = 60
"""The same if /proc shows it as running. It may be frozen, but more likely the driver is slow."""
LEFTOVER_MEMORY: float = 3
"""How long memory without a visible owner is watched: the driver frees an ended job's late."""
CARD_CHECK: float = 60
"""The first waiter asks the driver this often whether a card has failed or recovered."""
CARD_FAULT_LIMIT: float = 600
"""How long a waiter outlasts errors from the cards that it needs."""
START_WITHIN: float = 10
"""How long a container or command made through Docker's API holds its cards unstarted."""
START_WITHIN_IF_WANTED: float = 0.25
"""The same once another request on that socket waits for cards, perhaps from the same client."""

KEEP_WAITING: float = 1
"""A client of the API hears this often that its request still waits."""
RESTORE: float = 2
"""A keeper checks its lease's record this often, and restores it if it is damaged or deleted."""
KEEPER_RETRY: float = 2
"""A keeper's pause after a fault, and its longest between questions that have settled nothing."""

FIRST_SAMPLE: float = 1
"""A lease's age when its keeper asks for a sample, and the pause between a young job's samples."""
SAMPLE: float = 5
"""The pause between samples once every job on the card is older."""
SURVEY: float = 60
"""One sampler looks this often for jobs that compute on cards without any lease."""
