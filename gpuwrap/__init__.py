"""Hand out a machine's free GPUs to containers."""

__version__ = "0.3.0"

__all__ = ["Card", "Grant", "OutOfTime", "Refusal", "lease"]

TYPE_CHECKING = False  # Every command loads this file, and has no time for `typing` or the API.
if TYPE_CHECKING:
    from gpuwrap.api import Card, Grant, lease
    from gpuwrap.errors import OutOfTime, Refusal
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'gpuwrap' has no attribute {name!r}")
        from importlib import import_module

        module = "errors" if name in ("OutOfTime", "Refusal") else "api"
        return getattr(import_module(f"gpuwrap.{module}"), name)
