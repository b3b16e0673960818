"""Checks a workload's result, and times it beside the peers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm_builder.config import Config
from anygemm_builder.dtypes import FP8, as_dtype, widened

from .. import epilogue as ep
from ..backend import Device
from ..conformance.accuracy import Reference, limits, require
from .contest import Contest
from .device import DeviceContest, torch_device
from .host import HostContest
from .workloads import Workload, gates


@dataclass(frozen=True)
class Result:
    workload: Workload
    config: Config
    seconds: float
    peers: dict[str, float]

    @property
    def peer(self) -> str | None:
        """The fastest."""
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """Our speed over the fastest peer's."""
        return self.peers[self.peer] / self.seconds if self.peer else None

    def facts(self) -> dict[str, Any]:
        return {
            "workload": str(self.workload),
            "flops": self.workload.flops,
            "seconds": self.seconds,
            "peer_seconds": self.peers,
            "peer": self.peer,
            "ratio": self.ratio,
            "config": self.config.given(),
        }


def contest_for(workload: Workload, device: Device) -> Contest:
    """Without PyTorch, a GPU is timed on host arrays, with the copies included."""
    return (DeviceContest if device.kind == "gpu" and torch_device(device) else HostContest)(workload, device)


def check(contest: Contest, result: Any) -> None:
    """Compares up to 64 rows and columns, the last ones included, with float64."""
    workload, everything = contest.workload, slice(None)
    rows, cols = (np.unique(np.linspace(0, extent - 1, 64).astype(int)) for extent in (workload.m, workload.n))
    bias = contest.to_numpy(contest.bias[None], everything, cols) if workload.epilogue else 0
    reference = Reference.of(
        contest.to_numpy(contest.a, rows, everything), contest.to_numpy(contest.b, everything, cols), added=bias
    )
    found, out = contest.to_numpy(result, rows, cols), as_dtype(result.dtype)
    if not workload.epilogue:
        units = "fp8" if workload.dtype in FP8 else "exact" if workload.precision == "ieee" else workload.precision
        reference.check(found, widened(workload.dtype), out, str(workload), units)
        return
    if workload.epilogue == "regions":
        expected = ep.evaluate(gates, reference.value, split=int(np.searchsorted(cols, workload.split)))
    else:
        expected = ep.evaluate(workload.epilogue, reference.value)
    # These activations have a slope of at most 1.13, and add a few roundings of their own.
    inherited = 1.2 * (workload.k + 16) * limits(widened(workload.dtype))[0] * reference.magnitude
    require(
        abs(found - expected) <= inherited + limits(out)[0] * abs(expected) + limits(out)[1],
        found,
        expected,
        str(workload),
    )


def measure(workload: Workload, device: Device, rounds: int = 5) -> Result:
    """Every contender allocates its own result, as in ordinary use."""
    contest = contest_for(workload, device)
    ours, peers = contest.ours(), dict(contest.peers())
    check(contest, ours())
    for run in peers.values():
        run()
    seconds, *others = contest.time([ours, *peers.values()], rounds)
    return Result(workload, workload.plan(device).config, seconds, dict(zip(peers, others, strict=True)))
