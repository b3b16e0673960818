"""Cases of `grouped_gemm`, in its stacked form and on lists."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import anygemm as ag
from anygemm.conformance.accuracy import Array, wide
from anygemm.conformance.guarded import Layout

from .operands import Operands
from .outputs import Output, check_all
from .sinks import Sink
from .trial import ANY_TYPE, Trial


@dataclass
class Route:
    """Where the rows of one product come from, and where its rows and columns go. An index of -1 skips one."""

    picks: Array
    rows: Array
    cols: Array


class Routing:
    """Draws whether a call gathers, scatters and accumulates, and then the indices of each product."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self.gathers = trial, trial.chance(0.35)
        self.adds, self.scattered_axes = False, 0
        if trial.wants("Scatter", 0.5):
            self.adds = trial.chance(0.6)
            self.scattered_axes = trial.pick(0, 1, 1, 2) if self.adds else trial.pick(1, 1, 2)
        self._index_type, self._skips = trial.pick(np.int32, np.int32, np.int64), trial.chance(0.4)
        trial.keywords |= {"accumulate": self.adds, "deterministic": trial.chance(0.5)}

    def route(self, m: int, n: int) -> Route:
        return Route(
            self._indices(m, repeats=True) if self.gathers else np.arange(m),
            self._indices(m, repeats=self.adds) if self.scattered_axes else np.arange(m),
            self._indices(n, repeats=self.adds) if self.scattered_axes == 2 else np.arange(n),
        )

    def _indices(self, count: int, repeats: bool) -> Array:
        indices = self._trial.generator.choice(count, count, repeats)
        return np.where(self._trial.generator.random(count) < 0.1 * self._skips, -1, indices)

    def arguments(self, route: Route) -> dict[str, Any]:
        def put(name: str, indices: Array) -> Any:
            return self._trial.put(name, indices.astype(self._index_type))

        found = {"gather": put("gather", route.picks)} if self.gathers else {}
        if self.scattered_axes:
            rows = put("scatter", route.rows)
            found["scatter"] = (rows, put("scatter[1]", route.cols)) if self.scattered_axes == 2 else rows
        return found

    def place(self, output: Output, route: Route, live: Array, layout: Layout | None = None) -> Any:
        """Moves an output's expected values to where they go, and returns `out`. Only `live` rows are computed."""
        values = output.expected = np.atleast_1d(output.expected)
        if "Scatter" not in self._trial.features or values.ndim != 2:
            if values.shape[:1] == live.shape:  # otherwise it is a reduction that will be refused
                output.expected = np.where(live[:, None] if values.ndim == 2 else live, values, 0)
            return output.room(self._trial, layout=layout)

        before = self._trial.values(values.shape, output.dtype)
        output.expected = wide(before).copy()
        kept_rows, kept_cols = live & (route.rows >= 0), route.cols >= 0
        destination = np.ix_(route.rows[kept_rows], route.cols[kept_cols])
        if self.adds:
            np.add.at(output.expected, destination, values[np.ix_(kept_rows, kept_cols)])
        else:
            output.expected[destination] = values[np.ix_(kept_rows, kept_cols)]
        return output.room(self._trial, before, layout)


def stacked(trial: Trial) -> None:
    trial.begin("grouped_gemm, stacked", *ANY_TYPE)
    groups = trial.pick(1, 3, 3, 20)
    m, n, k = trial.extent(900), trial.extent(300), trial.extent(300)
    operands, routing = Operands(trial), Routing(trial)
    sink, route = Sink(trial, ("row", "col", "group"), routing.adds), routing.route(m, n)
    (a, on_a), (halves, on_b) = operands.a(m, k), operands.b(groups, k, n)

    ends = np.sort(trial.generator.integers(0, m + 1, groups))
    ends[-1] = trial.pick(m, m, ends[-1])
    group = np.minimum(np.searchsorted(ends, np.arange(m), "right"), groups - 1)
    trial.keywords |= routing.arguments(route) | {"offsets": trial.put("offsets", ends)}
    parts = np.split(a[route.picks], ends[:-1])
    sums = [np.concatenate([x @ y for x, y in zip(parts, b, strict=True)]) for b in halves]
    if trial.chance(0.4):
        biases, trial.keywords["bias"] = operands.bias(*trial.pick((n,), (groups, n)))
        sums = [x + np.broadcast_to(bias, (groups, n))[group] for x, bias in zip(sums, biases, strict=True)]

    weight = sink.weight((m, 1), (m, n), (n,))
    outputs = sink.expected(sums, weight, row=np.arange(m)[:, None], col=np.arange(n), group=group[:, None])
    live = (np.arange(m) < ends[-1]) & (route.picks >= 0)
    sink.direct(outputs, [routing.place(each, route, live) for each in outputs])
    check_all(outputs, trial.run(ag.grouped_gemm, on_a, on_b))


def listed(trial: Trial) -> None:
    trial.begin("grouped_gemm, lists", *ANY_TYPE)
    operands, routing = Operands(trial), Routing(trial)
    sink, has_bias = Sink(trial, ("row", "col", "group"), routing.adds), trial.chance(0.3)
    out_layout = trial.pick(trial.layout(), trial.layout(), None)

    arguments, outputs, rooms = [], [], []  # each has an entry for each group
    for group in range(trial.pick(1, 2, 2, 6)):
        m, n, k = (trial.extent(200) for _ in "mnk")
        (a, on_a), (halves, on_b), route = operands.a(m, k), operands.b(k, n), routing.route(m, n)
        given, sums = {"a": on_a, "b": on_b} | routing.arguments(route), [a[route.picks] @ b for b in halves]
        weight: Any = 1
        if has_bias:
            biases, given["bias"] = operands.bias(n)
            sums = [x + bias for x, bias in zip(sums, biases, strict=True)]
        if sink.is_weighted:
            weight, given["weight"] = trial.addend("weight", (m, 1))
        arguments.append(given)
        outputs.append(sink.expected(sums, weight, row=np.arange(m)[:, None], col=np.arange(n), group=group))
        rooms.append([routing.place(each, route, route.picks >= 0, out_layout) for each in outputs[-1]])

    lists = {name: [given[name] for given in arguments] for name in arguments[0]}
    if sink.is_weighted:
        trial.keywords["epilogue_inputs"] = {"weight": lists.pop("weight")}
    left, right = lists.pop("a"), lists.pop("b")
    trial.keywords |= lists
    sink.direct([each for own in outputs for each in own], [list(each) for each in zip(*rooms, strict=True)])
    returned = trial.run(ag.grouped_gemm, left, right)
    results = returned if isinstance(returned, tuple) else (returned,)
    for group, own in enumerate(outputs):
        check_all(own, tuple(each[group] for each in results))
