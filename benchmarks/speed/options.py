"""What a shorter run leaves out."""

from typing import NamedTuple


class Options(NamedTuple):
    most_runs: int | None
    scale: float
    rows: list[str]
    peers: list[str]

    def runs(self, usual):
        return min(usual, self.most_runs or usual)

    def size(self, usual):
        """How many jobs or lines of history to have."""
        return max(round(usual * self.scale), 1)

    def chosen(self, rows):
        words = self.rows or [""]
        return {name: row for name, row in rows.items() if any(word in name for word in words)}

    def among_peers(self, *peers):
        return [peer for peer in peers if peer.__name__.replace("_", "-") in self.peers]
