"""Reads names as people type them: in any case, and with or without separators."""

from collections.abc import Iterable, Mapping

from .errors import ArgumentError


def folded(text: str) -> str:
    """The form in which names are compared. "SM_90", "sm-90" and "sm90" have the same one."""
    return text.strip().lower().replace("_", "").replace("-", "").replace(" ", "")


class Names:
    """The names that an argument can take. `aliases` gives the name that each other usual word stands for."""

    def __init__(self, noun: str, names: Iterable[str], aliases: Mapping[str, str] | None = None) -> None:
        self.noun, self.names = noun, tuple(names)
        spellings = dict(aliases or {}) | {name: name for name in self.names}
        self._meanings = {folded(spelling): name for spelling, name in spellings.items()} | spellings

    def find(self, given: object) -> str | None:
        if not isinstance(given, str):
            return None
        return self._meanings.get(given) or self._meanings.get(folded(given))

    def read(self, given: object) -> str:
        """The name that `given` stands for. Raises if there is none."""
        if (name := self.find(given)) is None:
            raise ArgumentError(f"there is no {self.noun} {given!r}; there are {', '.join(map(repr, self.names))}")
        return name
