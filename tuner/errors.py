"""The errors that every package may raise, and how to print them. This module imports nothing."""


class InputError(ValueError):
    """Bad input. The message is one line that gives the place, the value and the fix."""


class RunnerError(RuntimeError):
    """No trial can run. A candidate's own failure is a status, never an error."""


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a terminal shows and never obeys it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
