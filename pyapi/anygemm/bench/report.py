"""Shows results as a table or a chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from anygemm import ArgumentError

from .contest import installed
from .measure import Result


def geometric_mean(results: Sequence[Result]) -> float | None:
    ratios = [result.ratio for result in results if result.ratio]
    return statistics.geometric_mean(ratios) if ratios else None


def table(results: Sequence[Result], title: str) -> Table:
    mean = geometric_mean(results)
    drawn = Table(title=title, caption=f"geometric mean {mean:.2f}x" if mean else "no peer is installed", box=None)
    drawn.add_column("workload", no_wrap=True)
    for heading in ("us", "GFLOP/s", "peer", "GFLOP/s", "ratio"):
        drawn.add_column(heading, justify="right")
    for result in results:
        flops = result.workload.flops / 1e9
        peer = [result.peer, f"{flops / result.peers[result.peer]:,.0f}", f"{result.ratio:.2f}x"] if result.peer else []
        drawn.add_row(str(result.workload), f"{result.seconds * 1e6:,.1f}", f"{flops / result.seconds:,.0f}", *peer)
    return drawn


def require_plotting(path: Path) -> None:
    """Checks that a chart can be saved. It is called before the run, so that no measurement is lost."""
    if not installed("matplotlib"):
        raise ArgumentError('--plot needs matplotlib: pip install ".[plot]"')
    if path.suffix not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ArgumentError(f"--plot takes a .png, .svg or .pdf file in a folder that exists, not {path}")


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.34 * len(results)), layout="constrained")
    axes, rows = figure.subplots(), range(len(results))
    scale, unit = (1e12, "TFLOP/s") if max(r.workload.flops / r.seconds for r in results) > 1e13 else (1e9, "GFLOP/s")
    ours = [result.workload.flops / result.seconds / scale for result in results]
    theirs = [rate / result.ratio if result.ratio else 0 for rate, result in zip(ours, results, strict=True)]
    peers = " / ".join(dict.fromkeys(result.peer for result in results if result.peer))
    axes.barh([row - 0.2 for row in rows], ours, 0.4, label="anygemm", color="#1f6feb")
    axes.barh([row + 0.2 for row in rows], theirs, 0.4, label=peers, color="#afb8c1")
    for row, result in enumerate(results):
        if result.ratio:
            axes.annotate(f" {result.ratio:.2f}x", (max(ours[row], theirs[row]), row), va="center", fontsize=9)
    axes.set_yticks(rows, [str(result.workload) for result in results])
    axes.set(xlabel=unit, title=title, ylim=(len(results) - 0.4, -0.6), xlim=(0, 1.1 * max(ours + theirs)))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
