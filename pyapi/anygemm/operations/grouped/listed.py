"""The list form of `grouped_gemm`: reads its lists, poses its problem, and checks its indices."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from anygemm import _core
from anygemm.arrays import overlap, transfer
from anygemm.arrays.lists import ArrayList
from anygemm.arrays.memory import to_device
from anygemm.arrays.placement import device_holding
from anygemm.arrays.untraced import untraced
from anygemm.backends.protocol import HOST
from anygemm.operations.fused import fusion_of
from anygemm.operations.pairs import SECONDS, Paired, seconds_of
from anygemm.planning.request import Described, Objects, Posed, Request
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, ShapeError
from anygemm_builder.operations.grouped.lists import ListArgument, Lists, first, listed_problem
from anygemm_builder.operations.grouped.problem import Listing

from .indices import Runs, typical
from .stacked import BIAS, COLS, GATHER, ROWS, SECOND_B, A, B, Grouped

_INDICES = (GATHER, ROWS, COLS)


class GroupedLists(Grouped):
    """The operation behind the list form of `grouped_gemm`."""

    lists = True
    cached = (8, 8)  # each variant holds tables as long as its lists

    def reader(self, request: Request) -> Callable[[Objects], Objects]:
        return partial(self._read, request.names, len(request.out_dtypes))

    @untraced
    def _read(self, names: list[str], outputs: int, objects: Objects) -> Objects:
        """Replaces each argument that holds arrays by an `ArrayList`, and finds out how those overlap."""
        groups = len(objects[A]) if isinstance(objects[A], list | tuple) else 0
        inputs: dict[int, ArrayList] = {}
        outs: dict[int, ArrayList] = {}
        for position, (name, given) in enumerate(zip(names, objects, strict=True)):
            if given is None and position not in (A, B):
                continue
            if position < BIAS and not isinstance(given, list | tuple):
                raise ArgumentTypeError(f"without offsets, {name} must be a list with an entry for each group")
            marked = position in self.per_group
            shape: tuple[int, ...] = getattr(given, "shape", ())
            if name in ("bias", SECONDS[1]) and len(shape) == 2 and shape[0] != 1:
                marked = True  # (G, N), as in the stacked form
            if position >= len(objects) - outputs:
                outs[position] = _as_list(name, given, groups, marked)
                outs[position].check_writable()
                outs[position].given = given
            elif marked or not np.isscalar(given):
                inputs[position] = _as_list(name, given, groups, marked).made_native()
        if outs:
            self._note_overlaps(inputs, list(outs.values()))
        lists = inputs | outs
        return tuple(lists.get(position, given) for position, given in enumerate(objects))

    def _note_overlaps(self, inputs: dict[int, ArrayList], outs: list[ArrayList]) -> None:
        """Records in each output how it overlaps the inputs and the other outputs."""
        written = overlap.spans_of(outs)
        aliased = overlap.may_meet(written, overlap.spans_of(inputs.values()))
        for position in _INDICES:  # these are still being read while `out` is written
            if aliased and position in inputs and overlap.may_meet(written, overlap.spans_of([inputs[position]])):
                inputs[position] = _copy_of(inputs[position])
        tangled = _tangled(outs, may_share=self.accumulate or ROWS in inputs)
        for out in outs:
            out.aliased, out.tangled = aliased, tangled

    def pose(self, request: Request, described: Sequence[Described], aliased: bool) -> Posed:
        given = [each for each in described if isinstance(each, ListArgument)]
        second = seconds_of(self, described)[0]
        lists = Lists(
            {each.position: each.layouts for each in given},
            A,
            B,
            GATHER,
            ROWS,
            COLS,
            second.position if second else None,
        )
        fusion, outs = fusion_of(request, described, described[BIAS])
        tangled = any(each.tangled for each in given)
        problem, table = listed_problem(lists, fusion, outs, self.options(request, aliased), tangled)
        return Posed(problem, [table[position] for position in range(len(described))[-len(outs) :]], table)

    def inspect(self, posed: Posed, arguments: _core.Arguments) -> None:
        assert posed.table is not None
        found = {}
        for position in _INDICES:
            indices = arguments[position]
            if indices and indices.on_host.any() and indices.filled.any():
                values = np.concatenate(indices.host_contents, dtype=np.int64, casting="unsafe")
                if indices.layouts.dtype.kind == "uint" and indices.on_host.all():
                    values = values.view(np.uint64)
                found[position] = Runs(indices.template, values, indices.layouts.cols)
                found[position].check_range(posed.table[position].cols)
        # Which rows are written must be known in full, or a repeat may be harmless.
        if self.accumulate or ROWS not in found or (arguments[GATHER] and GATHER not in found):
            return
        m, n, _ = cast(Listing, posed.problem).sizes
        out, groups = arguments.objects[-len(posed.results)], np.arange(len(m))
        written = found[ROWS].spread(n > 0) & (found[GATHER].values >= 0 if GATHER in found else True)
        # Rows must differ among the groups that write one view, unless those scatter their columns too.
        found[ROWS].check_distinct(written, int(out.layouts.rows.max()) * (groups if arguments[COLS] else out.same_as))
        if cols := found.get(COLS):
            cols.check_distinct(cols.spread(m > 0), int(out.layouts.cols.max()) * groups)

    def typical_contents(self, posed: Posed) -> Mapping[int, Any]:
        indices = {position: each for position, each in (posed.table or {}).items() if position in _INDICES}
        return {at: list(map(typical, each.rows.tolist(), each.cols.tolist())) for at, each in indices.items()}


class PairedLists(Paired, GroupedLists):
    names = (*Grouped.names, *SECONDS)
    quantized_operands = (B, SECOND_B)


def _as_list(name: str, given: Any, groups: int, per_group: bool) -> ArrayList:
    """Reads a list, an array with an entry for each group, or one array for all groups."""
    whole = name.replace("{", "{{").replace("}", "}}")
    template = "scatter[{}][1]" if name == "scatter[1]" else whole + "[{}]"
    if not isinstance(given, list | tuple):
        return _sliced(name, template, given, groups) if per_group else ArrayList(whole, [given], groups)
    if len(given) != groups:
        raise ShapeError(
            f"a has {groups} entries, but {name} has {len(given)}, so group {min(groups, len(given))} is incomplete; "
            "every list needs one entry for each group"
        )
    if given and all(isinstance(each, numbers.Number) for each in given):
        return _sliced(name, template, np.array(given), groups)
    return ArrayList(template, given, groups)


def _sliced(name: str, template: str, array: object, groups: int) -> ArrayList:
    """Cuts an array along its first axis into a list with an entry for each group. Nothing is copied."""
    whole = _core.Arguments(lambda _: name, (array,), 0, 0).view(0)
    if whole is None or whole.shape[:1] != (groups,):
        shape = whole.shape if whole else ()
        raise ShapeError(f"{name} has shape {shape}, but needs an entry for each of {groups} groups")
    if not whole.native and whole.memory == HOST:
        return ArrayList(template, [transfer.host_array(whole)[group, ...] for group in range(groups)], groups)
    start, step, layout = whole.address, whole.strides[0], (whole.dtype, whole.shape[1:], whole.strides[1:])
    views = [
        _core.View(start + g * step, *layout, whole.memory, native=whole.native, owner=whole) for g in range(groups)
    ]
    return ArrayList(template, views, groups, source=array)


def _copy_of(original: ArrayList) -> ArrayList:
    """A list with a copy of each entry, in the same kind of memory."""
    copies: list[object] = []
    for group, array in enumerate(original.arrays):
        view = original.entry(group)
        on_host = view.memory == HOST
        copies.append(
            transfer.host_array(view).copy() if on_host else to_device(array, device_holding(view.memory, "it"))
        )
    copy = ArrayList(original.template, copies, len(copies))
    copy.copied = True
    return copy


def _tangled(outs: list[ArrayList], may_share: bool) -> bool:
    """Whether outputs overlap without being the same view. Raises if they may not overlap as they do."""
    advice = "to place each product somewhere of its own, pass scatter, and to add them up, accumulate=True"
    if not may_share:
        for out in outs:
            if (group := first(out.filled & (out.same_as != np.arange(len(out.same_as))))) is not None:
                name = out.name_of(group)
                raise ArgumentError(f"groups {out.same_as[group]} and {group} both write to {name}; {advice}")
    if (clash := overlap.shared_elements(outs)) is None:
        return False
    (one, one_group), (other, other_group) = clash
    if not may_share or one != other:
        names = f"{outs[one].name_of(one_group)} and {outs[other].name_of(other_group)}"
        raise ArgumentError(f"{names} share memory; {'each output needs its own' if may_share else advice}")
    return True
