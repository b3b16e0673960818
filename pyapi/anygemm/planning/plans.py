"""`plan`: the choice and the compile of a call, done ahead of it and open to inspection."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from anygemm.arrays.arguments import stand_in
from anygemm.arrays.pickles import check_format
from anygemm.arrays.placement import default_device, device_named
from anygemm.arrays.untraced import untraced
from anygemm.backends import registry
from anygemm.backends.protocol import Backend, Device
from anygemm.compilation import kernels
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, PlacementError
from anygemm_builder.model.spelling import Names
from anygemm_builder.model.target import Target
from anygemm_builder.problem.problem import Problem

from . import bound, choice, dispatch, stored
from .expected import Expected
from .explanation import Explanation, explain
from .request import OPERANDS, Request


@untraced
def plan(operation: Callable[..., Any], *args: Any, target: Target | str | None = None, **keywords: Any) -> "Plan":
    """Chooses and compiles the kernels of a call ahead of time, without running it.

    Args:
        operation: `gemm`, `grouped_gemm`, `nearest`, `conv` or `convolve2d`.
        args, keywords: The operation's own arguments. Any array may be a `TensorSpec`, as no contents are needed.
        target: A `Target`, or a name such as "sm90", to plan for a device that need not be present.

    Returns:
        A `Plan`. Call it with arrays of the planned shapes, strides and types.

    Example:
        >>> spec = ag.TensorSpec((2, 2), "f32")
        >>> plan = ag.plan(ag.gemm, spec, spec)
        >>> plan(np.float32([[1, 2], [3, 4]]), np.float32([[1, 0], [1, -1]]))
        array([[ 3., -2.],
               [ 7., -4.]], dtype=float32)
    """
    planned = Plan(operation, args, keywords, target)
    planned.compile()
    return planned


FORMS = ("source", "ptx", "cubin", "spirv", "isa")
"""What `Plan.emit` gives with the built-in back ends."""


class Plan:
    """An operation with its shapes, strides, types and epilogue fixed. Call it with arrays like the planned ones.

    `plan` makes one and compiles it. A Plan that is constructed directly chooses its kernels, but compiles none until
    it is called. It keeps none of the arrays that it was made from, and it can be pickled.

    Args:
        operation, target: As for `plan`. `target` may be None.
        args, keywords: The operation's positional arguments as a tuple, and its keywords as a dict.

    Example:
        >>> spec = ag.TensorSpec((4096, 4096), "bf16")
        >>> ag.Plan(ag.gemm, (spec, spec), {"epilogue": "gelu"}, "sm90").config.mainloop
        'sm90'
    """

    __module__ = "anygemm"  # the name that pickles use

    def __init__(
        self,
        operation: Callable[..., Any],
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        target: Target | str | None,
    ) -> None:
        if not callable(operation) or operation not in dispatch.PARSERS:
            raise ArgumentTypeError(
                "the first argument of plan must be one of anygemm's operations, such as anygemm.gemm"
            )
        dispatch.check_signature(operation, args, keywords)
        fields, objects, self._stream = dispatch.PARSERS[operation](*args, **keywords)
        self._operation, self._request = operation, Request(*fields).respelled()
        target = None if target is None else registry.target_named(target)
        dispatch.check_hashable(self._request)
        _check_target(target, self._request)
        self._expected = Expected(self._request, objects, target)
        self._blueprint, self._after_operands = self._expected.blueprint, self._expected.numbers[OPERANDS:]
        self._takes_operands_whole = not self._request.operation.splits_operands
        self._rebind = partial(self._request.operation.rebind, self._request, self._expected.numbers)
        self._dispatcher = dispatch.dispatcher_for(self._request, self._expected.build)

    def __getstate__(self) -> dict[str, Any]:
        """What was asked for and what was chosen; see `stored`. Kernels come from the disk cache or the compiler."""
        if self._stream is not None:
            raise ArgumentError("a plan that holds a stream cannot leave its process; give the stream to each call")
        request, target, device = self._request, self._expected.target, self._request.device
        if self.device and self.device is not default_device(request.backend):
            device = str(self.device)  # the arrays may have chosen it, and their specs do not say so
        elif not isinstance(device, str | None):
            device = str(device_named(device, request.backend))
        keywords = request.operation.keywords(request, self._expected.specs())
        keywords |= {
            "backend": request.backend,
            "device": device,
            "config": request.config,
            "precision": request.precision,
        }
        return {
            "format": stored.FORMAT,
            "operation": self._operation,
            "keywords": {name: stored.to_plain(value) for name, value in keywords.items() if value is not None},
            "target": target and asdict(target),
            "config": self.config.to_json(),
            "tuned": self._blueprint.tuned,
            "symmetric": self.problem.symmetric,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("plan", state, stored.FORMAT)
        keywords = {name: stored.from_plain(value) for name, value in state["keywords"].items()}
        if state.get("symmetric"):  # b lies where a does
            keywords["b"] = stand_in(keywords["b"], position=0)
        Plan.__init__(self, state["operation"], (), keywords, state["target"] and Target(**state["target"]))
        if candidate := self._blueprint.builder.accepts(self.problem, Config.from_json(state["config"])):
            self._blueprint.choose(candidate, state["tuned"])

    @property
    def problem(self) -> Problem:
        """What is to be computed, as the `CollectiveBuilder` sees it."""
        return self._blueprint.problem

    @property
    def config(self) -> Config:
        """The complete `Config` of the chosen kernel. Passing it as `config=` gives the same kernel again."""
        return self._blueprint.candidate.config

    @property
    def target(self) -> Target:
        """The `Target` that the kernels were chosen for."""
        return self._blueprint.builder.target

    @property
    def device(self) -> Device | None:
        """The device that the plan runs on, or None if it was made for a `target`."""
        return self._blueprint.device

    @property
    def source(self) -> str:
        """The C++ of the kernel that multiplies. An empty result has no kernel, and gives ""."""
        schedule = self._blueprint.schedule
        return schedule.launches[schedule.main].source if schedule.launches else ""

    def explain(self) -> Explanation:
        """Describes the problem, the chosen config, the launches, and how the other candidates fared.

        Returns:
            The text. Its `facts` attribute holds the same as a dict.

        Example:
            >>> spec = ag.TensorSpec((2, 2), "f32")
            >>> ag.plan(ag.gemm, spec, spec).explain()
            problem ... target ... config ... estimate ... launches ...
        """
        return explain(self._blueprint)

    def emit(self, form: str) -> bytes:
        """Returns the kernel that multiplies, as bytes.

        Args:
            form: "source" for its C++, or a form that its back end compiles to: "ptx", "cubin", "spirv" or "isa".

        Example:
            >>> spec = ag.TensorSpec((2, 2), "f32")
            >>> b"struct Config" in ag.plan(ag.gemm, spec, spec).emit("source")
            True
        """
        if not self.source:
            raise ArgumentError("the result is empty, so there is no kernel to emit")
        form = Names("form", FORMS).find(form) or form  # a back end may have others
        if form == "source":
            return self.source.encode()
        return kernels.intermediate(self._backend(), form, self.source, self.target)

    def compile(self, *, every_m: bool = False) -> None:
        """Compiles the plan's kernels now, or reads them from the disk cache. `plan` has done this already.

        Args:
            every_m: Whether to add the few general kernels that serve any number of rows. A plain call like the planned
                one then never waits for a compiler, whatever its M.

        Example:
            >>> spec = ag.TensorSpec((2, 2), "f32")
            >>> ag.Plan(ag.gemm, (spec, spec), {}, None).compile()
        """
        self._blueprint.prove_atoms()
        schedules = [self._blueprint.schedule]
        if every_m and self.source:
            schedules += choice.schedules_for_every_m(self._blueprint.builder, self.problem)
        if self.device:
            kernels.prepare(self.device, schedules)
        else:
            sources = (launch.source for schedule in schedules for launch in schedule.kernels)
            kernels.images(self._backend(), sources, self.target, None)

    def _backend(self) -> Backend:
        return registry.backend_named(self.target.backend) if self.target.backend else default_device().plugin

    @untraced
    def __call__(self, *args: Any, stream: Any = None, **keywords: Any) -> Any:
        """Runs the planned operation, and returns what that operation returns.

        Args:
            args: The two operands.
            stream: A stream or queue to run on, in place of the planned one.
            keywords: The other arrays that the plan was made with, such as `bias` or `epilogue_inputs`, and
                optionally `out`. A number such as `alpha` keeps its planned value unless it is given.

        Example:
            >>> a, bias = np.ones((2, 2), np.float32), np.float32([0, -3])
            >>> plan = ag.plan(ag.gemm, a, a.copy(), bias=bias, epilogue="relu")
            >>> plan(a, 2 * a, bias=bias)
            array([[4., 1.],
                   [4., 1.]], dtype=float32)
        """
        # With the operands alone, everything else is as planned.
        plain = not keywords and len(args) == OPERANDS and self._takes_operands_whole
        objects = args + self._after_operands if plain else self._rebind(*args, **keywords)
        return self._dispatcher.call(objects, self._stream if stream is None else stream)

    @untraced
    def bind(self, *args: Any, stream: Any = None, **keywords: Any) -> Callable[[], Any]:
        """Ties the plan to one set of arrays, for a call that is repeated as their contents change.

        Args:
            args, stream, keywords: As for a call of the plan.

        Returns:
            A function of no arguments that makes the call each time it is run. It keeps the arrays alive.

        Example:
            >>> a, b = np.ones((2, 2), np.float32), np.ones((2, 2), np.float32)
            >>> run = ag.plan(ag.gemm, a, b).bind(a, b)
            >>> a *= 5
            >>> run()
            array([[10., 10.],
                   [10., 10.]], dtype=float32)
        """
        objects = self._rebind(*args, **keywords)
        return bound.bind(self._request, self._dispatcher, objects, self._stream if stream is None else stream)

    def tune(self, candidates: int = 12, *, progress: bool = True) -> Config:
        """Times the most promising kernels on scratch arrays, and keeps the fastest.

        The winner also goes to the tuning store on disk, so later calls of this size use it, in any process.

        Args:
            candidates: The most kernels to compile and time.
            progress: Whether to draw a progress bar on standard error.

        Returns:
            The winner's `Config`.

        Example:
            >>> spec = ag.TensorSpec((2, 2), "f32")
            >>> plan = ag.plan(ag.gemm, spec, spec)
            >>> plan.tune(candidates=1, progress=False) == plan.config
            True
        """
        from .tuning import tune  # it draws with a library that is slow to import

        tune(self._blueprint, self._expected.numbers, candidates, progress)
        self._dispatcher.clear()
        dispatch.forget()
        return self.config

    def __repr__(self) -> str:
        return f"<Plan for {self.problem} on {self.target.name}>"


def _check_target(target: Target | None, request: Request) -> None:
    if target is None or target.backend is None:
        return
    asked = request.backend if request.device is None else device_named(request.device, request.backend).backend
    if asked not in ("auto", target.backend):
        raise PlacementError(f"the target {target.name} is for the {target.backend} back end, not for {asked!r}")
