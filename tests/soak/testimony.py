"""Listen to the witnesses. Only what they say counts as a lease or as a double booking."""

import os
import time
from collections import defaultdict


class Account:
    """What one job's witness has said."""

    def __init__(self):
        self.cards, self.lease = [], ""
        self.starts = self.ends = 0


class Testimony:
    def __init__(self, folder, on_start, on_shared):
        self.accounts = defaultdict(Account)
        self.last_start = time.monotonic()
        self._on_start, self._on_shared = on_start, on_shared
        os.mkfifo(folder / "reports")
        (folder / "reports").chmod(0o666)
        self._reports = os.fdopen(os.open(folder / "reports", os.O_RDWR))

    def listen(self):
        for line in self._reports:
            number, verb, *facts = line.split()
            account = self.accounts[int(number)]
            if verb == "shares":
                self._on_shared(int(number), facts[0], int(facts[1]))
            elif verb == "ends":
                account.ends += 1
            elif verb == "starts":
                account.cards, account.lease = facts[0].split(","), facts[1]
                self.last_start = time.monotonic()
                account.starts += 1
                if account.starts == 1:
                    self._on_start(int(number))
