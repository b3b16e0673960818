"""The check that every pickled array and plan starts with."""

from collections.abc import Mapping
from typing import Any

from anygemm_builder.model.errors import ArgumentError


def check_format(what: str, state: Mapping[str, Any], known: int) -> None:
    """Raises unless a pickle's state has the format that this release reads."""
    if state["format"] != known:
        raise ArgumentError(
            f"the pickled {what} has format {state['format']!r}, but this anygemm reads {known}; upgrade it"
        )
