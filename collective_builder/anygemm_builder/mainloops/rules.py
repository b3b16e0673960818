"""Rules that several mainloops share. Each says why it refuses a config."""

from collections.abc import Mapping
from typing import Any

from anygemm_builder.model.target import Target
from anygemm_builder.problem.problem import Problem

from .contract import Choice, Refusal, Rule


def one_of(field: str, *allowed: object) -> Rule:
    """A rule for a field that can take only these values."""

    def rule(config: Choice, problem: Problem, target: Target) -> Refusal | None:
        value = getattr(config, field)
        if all(each in allowed for each in (value if field == "loaders" else [value])):
            return None
        if allowed == (None,):
            return Refusal(f"it has no {field}")
        return Refusal(f"{field} is {value!r}, but can only be {' or '.join(map(repr, allowed))}")

    return rule


def blocks_divide_tile(config: Choice, problem: Problem, target: Target) -> Refusal | None:
    if config.tile[0] % config.block[0] or config.tile[1] % config.block[1]:
        return Refusal(
            f"a {config.tile[0]}x{config.tile[1]} tile is not made of whole {config.block[0]}x{config.block[1]} blocks"
        )
    return None


def within_limits(items: int, shared_bytes: int, target: Target) -> Refusal | None:
    """Refuses a work-group that needs more work-items or more memory than the target has."""
    if shared_bytes > target.shared_bytes:
        return Refusal(f"needs {shared_bytes} bytes of shared memory; {target.name} has {target.shared_bytes}")
    if items > target.max_work_items:
        return Refusal(f"needs {items} work-items in a group; {target.name} allows {target.max_work_items}")
    return None


def fixed_rules(values: Mapping[str, Any]) -> tuple[Rule, ...]:
    """Rules for the fields in which a mainloop offers no choice."""
    return tuple(one_of(name, value[0] if name == "loaders" else value) for name, value in values.items())
