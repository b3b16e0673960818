"""Every error derives from `Error`, and from the built-in that NumPy would raise."""


class Error(Exception):
    """The base of all of anygemm's errors."""


class ShapeError(Error, ValueError):
    """Shapes that do not fit together."""


class ArgumentError(Error, ValueError):
    """A value that an argument cannot take."""


class OutOfRangeError(Error, IndexError):
    """An index or an offset that points outside its array."""


class ArgumentTypeError(Error, TypeError):
    """An unsupported element type, or an object of the wrong kind."""


class EpilogueError(Error, TypeError, ValueError):
    """An epilogue function that cannot be traced, or that does not match its inputs or outputs."""


class ConfigError(Error, ValueError):
    """A config that is malformed, or that no mainloop can use for the problem."""


class PlacementError(Error, ValueError):
    """Arrays, device, stream and back end that do not agree, or a device that does not exist."""


class BackendError(Error, RuntimeError):
    """A back end that is unavailable, or a failure in its compiler or driver."""


class OutOfMemoryError(Error, MemoryError):
    """A result or a workspace that does not fit."""
