"""Reads the values on a command line, in the forms in which people type them."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any

from anygemm import Error
from anygemm_builder.model.spelling import Names

_NUMBER = r"\d+(?:_\d+)*"
_SEPARATOR = re.compile(r"\s*[xX\N{MULTIPLICATION SIGN}*,]\s*|\s+")
_LARGEST = 2**63 - 1


def _number(text: str, limit: int) -> int:
    if not re.fullmatch(_NUMBER, text) or len(text) > 100 or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    if int(text) > limit:
        raise argparse.ArgumentTypeError(f"{text} is too large; the limit is {limit}")
    return int(text)


def count(limit: int = _LARGEST) -> Callable[[str], int]:
    return lambda text: _number(text.strip(), limit)


def name_among(names: Names) -> dict[str, Any]:
    """The keywords of an option that takes one of these names."""

    def read(text: str) -> str:
        try:
            return names.read(text)
        except Error as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return {"type": read, "choices": names.names}


def shape(text: str) -> tuple[int, ...]:
    """Reads MxNxK, with any usual separator, or one number, which stands for a cube."""
    parts = _SEPARATOR.split(text.strip().strip("()[]").strip())
    if re.search(r",0\d\d(?!\d)", text):
        parts = []  # the commas of 1,024x768 group its digits, and reading it as 1x24x768 would be a guess
    if len(parts) not in (1, 3) or not all(re.fullmatch(_NUMBER, part) and part.strip("0_") for part in parts):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape; write MxNxK in positive integers, such as 4096x4096x1024"
        )
    extents = tuple(_number(part, _LARGEST) for part in parts)
    return extents if len(extents) == 3 else extents * 3


class Shapes(argparse.Action):
    """Reads words as shapes. The words of `64 x 64 x 64` or `64, 64, 64` belong together."""

    def __call__(self, parser: Any, options: Any, words: Any, option: Any = None) -> None:
        try:
            setattr(options, self.dest, self._read(words))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None

    def _read(self, words: Sequence[str]) -> Any:
        shapes: list[str] = []
        for word in words:
            if shapes and (_SEPARATOR.match(word) or _SEPARATOR.match(shapes[-1][-1:])):
                shapes[-1] += word
            else:
                shapes.append(word)
        return list(map(shape, shapes))


class OneShape(Shapes):
    """Reads all the words as one shape, so `64 32 16` is one too."""

    def _read(self, words: Sequence[str]) -> Any:
        return shape(" ".join(words))
