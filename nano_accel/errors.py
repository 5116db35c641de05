"""The errors that nano_accel raises, and its one warning category."""


class NanoAccelError(Exception):
    """The base of every error that nano_accel raises itself."""


class ConfigError(NanoAccelError, ValueError):
    """A flag has a bad value, or the flags don't fit each other or the job."""


class TransferError(NanoAccelError):
    """An object can't be sent to a worker, or back."""


class WorkerError(NanoAccelError):
    """A worker died, or could not start."""


class DivergenceError(NanoAccelError):
    """The workers are no longer doing the same thing."""


class NanoAccelWarning(UserWarning):
    """The call runs, but more slowly or less exactly than was asked."""
