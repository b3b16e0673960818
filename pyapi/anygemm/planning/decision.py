"""Where a problem runs, and with which kernels."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from anygemm.arrays.placement import place
from anygemm.backends.protocol import Device, Memory
from anygemm_builder.model.config import Config
from anygemm_builder.model.errors import ArgumentError, ArgumentTypeError, PlacementError
from anygemm_builder.model.target import Target
from anygemm_builder.problem.problem import PRECISIONS, Problem
from anygemm_builder.selection.candidates import Candidate

from . import tuning_store
from .collective import CollectiveBuilder
from .request import NOWHERE, Request


class Decision:
    """With a `target`, it needs no device. It holds no array."""

    def __init__(self, request: Request, problem: Problem, device: Device | None, target: Target | None) -> None:
        self.request, self.problem, self.device = request, problem, device
        if device is not None:
            target = replace(target, backend=device.backend) if target else device.target
        assert target is not None
        self.builder = CollectiveBuilder(target)
        stored = tuning_store.look_up(target, problem, request.config)
        tuned = self.builder.accepts(problem, stored) if stored else None
        self.choose(tuned or _best(target, problem, request.config), tuned=tuned is not None)

    def choose(self, candidate: Candidate, tuned: bool) -> None:
        self.candidate, self.tuned = candidate, tuned
        self.schedule = self.builder.schedule(self.problem, candidate)

    def follow(self, planned: "Decision") -> None:
        """What a plan shows is what runs, whatever the tuning store has learnt since; unless the arrays rule it out."""
        if self.problem == planned.problem and self.device is planned.device:
            self.choose(planned.candidate, planned.tuned)


@lru_cache(maxsize=32)
def _best(target: Target, problem: Problem, config: Config | None) -> Candidate:
    """Lists whose sizes change from call to call still pose the same few problems."""
    return CollectiveBuilder(target).choose(problem, config)


def check_options(request: Request) -> None:
    if request.precision not in PRECISIONS:
        raise ArgumentError(f"precision must be one of {', '.join(map(repr, PRECISIONS))}, not {request.precision!r}")
    if not isinstance(request.config, Config | None):
        raise ArgumentTypeError(f"config must be an anygemm.Config, not {type(request.config).__name__}")


def device_for(request: Request, memories: Mapping[str, Memory], target: Target | None) -> Device:
    """`memories` says where each named array is."""
    backend = target.backend if target and target.backend and request.backend == "auto" else request.backend
    device = place({name: memory for name, memory in memories.items() if memory != NOWHERE}, backend, request.device)
    if target and not _can_run(device, target):
        raise PlacementError(
            f"this plan is for the target {target.name}, which {device!r} cannot run; plan without target="
        )
    return device


def _can_run(device: Device, target: Target) -> bool:
    own = device.target
    return (
        target.backend in (None, device.backend)
        and (target.architecture in ("", own.architecture) or bool(own.vector_bytes and target.vector_bytes))
        and (own.vector_bytes > 0 or target.vector_bytes == 0)
    )
