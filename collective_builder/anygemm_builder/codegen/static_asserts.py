"""Shortens what a compiler says about a part that breaks one of the concepts in `contracts.hpp`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from anygemm_builder.model.errors import BackendError


@contextmanager
def naming_broken_contracts() -> Iterator[None]:
    """Raises an error that names the concept and what the part lacks. The compiler's whole log is its cause."""
    try:
        yield
    except BackendError as error:
        broken = re.search(r"assertion failed.*?\b((?:the|an?) [a-z ]+ breaks contract::\w+)", str(error))
        if not broken:
            raise
        # GCC says "the required expression", and Clang says "because", each followed by the code in quotes.
        unmet = re.search(r"(?:required expression|because) \W(\w[^\n]*?)\W (?:is|would be) invalid", str(error))
        lacks = f", which requires {unmet[1]}" if unmet else ""
        raise BackendError(f"{broken[1]}{lacks}; see anygemm/contracts.hpp") from error
