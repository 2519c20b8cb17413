"""The errors that every package may raise. This module imports nothing."""


class InputError(ValueError):
    """Bad input. The message is one line that gives the place, the value and the fix."""


class RunnerError(RuntimeError):
    """No trial can run. A candidate's own failure is a status, never an error."""
