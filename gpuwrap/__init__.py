"""Hand out a machine's free GPUs to containers."""

__version__ = "0.1.0"
