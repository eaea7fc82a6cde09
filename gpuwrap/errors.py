"""The ways gpuwrap itself fails, each with its exit status."""


class Refusal(Exception):
    """A fault, then any further lines: details and the next step."""

    status = 125

    def __init__(self, fault: str, *details: str) -> None:
        super().__init__("\n".join([fault, *details]))
        self.lines = (fault, *details)


class OutOfTime(Refusal):
    status = 75


class Cancelled(Refusal):
    status = 143  # As if by SIGTERM, which is what the engine would have sent to a container.


class NotExecutable(Refusal):
    status = 126


class NotFound(Refusal):
    status = 127
