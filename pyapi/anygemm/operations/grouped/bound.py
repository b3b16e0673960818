"""A call of the list form that is made again and again, from a table of addresses that was built once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anygemm.arrays.libraries import library_of

from .columns import Column
from .launcher import Launcher


class _Whereabouts:
    """Where a column's arrays are now."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self._table, self._owners = column.locate()

    def changed(self) -> bool:
        """Always, if reading an array makes a copy, as with nested lists and lazy conjugates."""
        return not np.array_equal(self._column.locate()[0], self._table)


class Bound:
    def __init__(self, launcher: Launcher, afresh: Callable[[], Any]) -> None:
        """`afresh` makes the same call from the caller's arrays, for when the table would be out of date."""
        foreign = [
            each for each in launcher.survey.columns.values() if not all(isinstance(x, np.ndarray) for x in each.arrays)
        ]
        places = {each: _Whereabouts(each) for each in foreign}
        self._afresh, self._copied = afresh, launcher.survey.copied or any(x.changed() for x in places.values())
        self._launcher = launcher if self._copied else launcher.prepare()
        # A tensor can be given other memory. On the host a look costs little beside the product, so it is followed.
        # On a device a look would outlast the launch, so a view holds on to the memory that it had.
        self._watched = [place for each, place in places.items() if each.on_host.any()]
        self._views = [library_of(x).view(x) for each in foreign if not each.on_host.all() for x in each.arrays]

    def __call__(self) -> Any:
        if self._copied or any(each.changed() for each in self._watched):
            return self._afresh()
        return self._launcher()
