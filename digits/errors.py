"""Errors that the command line prints as one line, without a traceback."""


class UserError(ValueError):
    """An error that the user can fix: an invalid setting, input file or environment."""


class InUseError(UserError):
    """Another process holds the run directory's lock, so this one must not write to it."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, for inclusion in another message."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0]
