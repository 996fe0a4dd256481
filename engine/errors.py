"""The error that users see."""


class UserError(Exception):
    """A mistake that the user can mend. It is printed once, with no traceback."""

    exit_status = 2


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return (str(error) or type(error).__name__).splitlines()[0]
