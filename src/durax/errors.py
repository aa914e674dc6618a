"""The failures that Durax explains in one message, and the exit code of each."""


class DuraxError(Exception):
    """A failure that a restart won't fix, such as divergence or no readable checkpoint."""

    exit_code = 1


class InputError(DuraxError, ValueError):
    """A file, path or argument that the user has to correct."""

    exit_code = 2


class ConfigError(InputError):
    """A setting that the user has to correct."""


class RetryableError(DuraxError):
    """A fault that a restart may fix: a storage error, a timeout, a lost peer."""

    exit_code = 42


class DeviceFault(RetryableError):
    """A device of this process has failed, so a launcher should leave its node out."""


class DamageError(DuraxError):
    """A checkpoint is not what was written. Unlike after a storage error, a retry won't help."""


class Preempted(DuraxError):
    """SIGTERM or SIGINT ended a fit, after the last finished step was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number
