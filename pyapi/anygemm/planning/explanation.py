"""The text of `plan.explain()`."""

from collections import Counter
from typing import Any

from .blueprint import Blueprint

_SHOWN = 5


class Explanation(str):
    """Text that shows as itself at a prompt. `facts` holds the same as plain data."""

    facts: dict[str, Any]

    def __repr__(self) -> str:
        return str(self)


def explain(blueprint: Blueprint) -> Explanation:
    chosen, schedule = blueprint.candidate, blueprint.schedule
    candidates = blueprint.builder.candidates(blueprint.problem, blueprint.request.config)
    others = [each for each in candidates if each.score is not None and each.config != chosen.config]
    refusals = Counter(f"{each.config.mainloop}: {each.refusal}" for each in candidates if each.refusal)
    # Shown are the next best candidates, and the best of each other mainloop.
    best_of = {
        each.config.mainloop: each for each in reversed(others) if each.config.mainloop != chosen.config.mainloop
    }
    shown = [each for rank, each in enumerate(others) if rank < _SHOWN or each is best_of.get(each.config.mainloop)]

    lines = [
        f"problem    {blueprint.problem}",
        f"target     {blueprint.builder.target.name}",
        f"config     {chosen.config}{', from the tuning store' if blueprint.tuned else ''}",
        f"estimate   {(chosen.score or 0) * 1e6:.1f} us",
        f"workspace  {schedule.workspace_bytes} bytes",
        "launches",
        *(
            f"  {launch.purpose}: {launch.groups} groups of {launch.items}, with {launch.shared_bytes} bytes shared"
            for launch in schedule.launches[: 2 * _SHOWN]
        ),
    ]
    if len(schedule.launches) > 2 * _SHOWN:
        lines.append(f"  and {len(schedule.launches) - 2 * _SHOWN} more")
    lines.append(f"other candidates ({len(others)}), by what differs")
    for each in shown:
        differences = (f"{k}={v!r}" for k, v in each.config.given().items() if v != getattr(chosen.config, k))
        lines.append(f"  {(each.score or 0) * 1e6:10.1f} us  {', '.join(differences)}")
    if refusals:
        lines += [f"refused ({refusals.total()})", *(f"  {reason}" for reason, _ in refusals.most_common(2 * _SHOWN))]

    text = Explanation("\n".join(lines))
    text.facts = {
        "problem": str(blueprint.problem),
        "target": blueprint.builder.target.name,
        "config": chosen.config.given(),
        "tuned": blueprint.tuned,
        "estimated_seconds": chosen.score,
        "workspace_bytes": schedule.workspace_bytes,
        "launches": [
            {
                "purpose": each.purpose,
                "groups": each.groups,
                "work_items": each.items,
                "shared_bytes": each.shared_bytes,
            }
            for each in schedule.launches
        ],
        "candidates": [
            {"config": c.config.given(), "estimated_seconds": c.score, "refusal": c.refusal} for c in candidates
        ],
    }
    return text
