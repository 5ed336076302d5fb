"""`training_loss.png`: the loss, and for preference tuning the rewards, their margin and the accuracy."""

import math
from pathlib import Path

import numpy as np

from shardtune.runs.history import Record

PANELS = {
    "loss": ("loss",),
    "rewards": ("rewards/chosen", "rewards/rejected"),
    "reward margin": ("rewards/margins",),
    "accuracy": ("rewards/accuracies",),
}
# A curve with more points than this is also drawn as means over windows.
SMOOTH_POINTS = 50


def plot_history(records: list[Record], path: Path) -> None:
    """Draw the records' curves, a panel for each kind that they hold, as a PNG file."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    logged = {key for record in records for key in record}
    panels = {title: keys for title, keys in PANELS.items() if logged.intersection(keys)}
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6.4 * columns, 4 * rows), layout="constrained")
    for place, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="step", title=title)
        for key in keys:
            label = key.removeprefix("rewards/") + ", " if len(keys) > 1 else ""
            curve = _curve(records, key)
            if len(curve) > SMOOTH_POINTS:
                (line,) = axes.plot(*curve.T, alpha=0.25, linewidth=0.8)
                means = np.array([window.mean(axis=0) for window in np.array_split(curve, SMOOTH_POINTS // 2)])
                axes.plot(*means.T, color=line.get_color(), label=f"{label}training")
            else:
                axes.plot(*curve.T, marker=".", label=f"{label}training")
            if f"eval_{key}" in logged:
                axes.plot(*_curve(records, f"eval_{key}").T, "o--", markersize=4, label=f"{label}evaluation")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend(loc="best")
    figure.savefig(path, format="png")


def _curve(records: list[Record], key: str) -> np.ndarray:
    """Return the finite values of one metric as `[points, 2]`: the step and the value."""
    points = [(record["step"], record[key]) for record in records if math.isfinite(record.get(key, math.nan))]
    return np.array(points).reshape(-1, 2)
