"""Checks a workload's result, and times it beside the peers."""

from dataclasses import dataclass
from typing import Any

from anygemm import Config, Device
from anygemm.planning.choice import waiting_for_the_best

from .contest import Workload
from .device import DeviceArena, torch_device
from .host import HostArena


@dataclass(frozen=True)
class Result:
    workload: Workload
    config: Config
    seconds: float
    peers: dict[str, float]

    @property
    def peer(self) -> str | None:
        """The name of the fastest peer, or None if there is no peer."""
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """Our speed divided by the fastest peer's."""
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


def measure(workload: Workload, device: Device, rounds: int = 5) -> Result:
    """Checks and times a workload. Without PyTorch, a GPU is timed on host arrays, with the copies included."""
    arena = DeviceArena(device) if device.kind == "gpu" and torch_device(device) else HostArena(device)
    ours, peers, check, host_time = workload.contest(arena)
    with waiting_for_the_best():
        check(ours())
    for run in peers.values():
        run()
    seconds, *others = arena.time([ours, *peers.values()], rounds, host_time)
    names = list(peers)
    if arena.on_gpu and arena.torch.version.hip:
        names = [each.replace("cuBLAS", "hipBLAS").replace("cuDNN", "MIOpen") for each in names]
    return Result(workload, workload.plan(device).config, seconds, dict(zip(names, others, strict=True)))
