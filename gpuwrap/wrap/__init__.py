"""Serve a command line. The prefix and the shims both come here, each with its own `Context`."""
