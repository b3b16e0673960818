"""What the builder hands over to be run: launches in order."""

from dataclasses import dataclass

from anygemm_builder.problem.fields import Slot


@dataclass(frozen=True)
class Launch:
    """One kernel, its grid, and its parameters with the slots that each call fills in."""

    purpose: str
    source: str
    groups: int
    items: int
    cluster: int
    shared_bytes: int
    params: bytes
    slots: tuple[Slot, ...]
    rows_at: tuple[int, ...] = ()
    """Where the parameters hold an open M."""


@dataclass(frozen=True)
class Schedule:
    """Launches that run in order, sharing one workspace."""

    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    main: int = 0
    """The index of the launch that multiplies."""
    tables: bytes = b""
    """Constant data that the launches read from device memory."""
    seconds: float = 0
    """The builder's estimate of the time that the launches take."""
    setup: tuple[Launch, ...] = ()
    """Launches that run once for each constant B, and fill the `kept_bytes` that the others then read."""
    kept_bytes: int = 0

    @property
    def kernels(self) -> tuple[Launch, ...]:
        """Every launch whose source must be compiled."""
        return self.setup + self.launches
