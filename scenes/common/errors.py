"""The error that commands print without a traceback."""


class UserError(Exception):
    """An error that the user can correct. The message names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
