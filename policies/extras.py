"""Report a missing optional dependency."""

import contextlib
from collections.abc import Iterator

from scenes.common.errors import UserError


@contextlib.contextmanager
def require_cosmos_extra(feature: str, package: str) -> Iterator[None]:
    """Turn an `ImportError` in the block into a `UserError` that gives the install command."""
    try:
        yield
    except ImportError as error:
        remedy = "In the project directory, run: pip install '.[cosmos]'"
        raise UserError(f"{feature} needs {package} ({error}). {remedy}") from error
