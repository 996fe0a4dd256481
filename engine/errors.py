"""The error that users see."""


class UserError(Exception):
    """A mistake that the user can mend. It is printed once, with no traceback."""

    exit_status = 2
