"""Matplotlib charts of a run, a study and a search."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nin_keras.metrics.classification import ReliabilityBins

Rows = Sequence[Mapping[str, Any]]  # the rows of a table, each by column name
BLUE = "#1f66a8"
ORANGE = "#d9730d"
COLOR_CYCLE_LENGTH = 10  # Matplotlib's default line colors repeat after this many lines


def render_figure(figure: Figure, image_format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=130)
    return buffer.getvalue()


def plot_learning_curve(history: Rows, metric_name: str) -> Figure:
    """Plot `metric_name` against epochs over the training images, and shade every stage except fine-tuning."""
    figure = Figure((4.2, 3.1))
    figure.subplots_adjust(left=0.16, bottom=0.15, right=0.98, top=0.92)
    axes = figure.subplots()
    stages = list(dict.fromkeys(row["stage"] for row in history))
    main_stage = "fine-tune" if "fine-tune" in stages else stages[-1]
    images_per_epoch = next(row["images"] for row in history if row["stage"] == main_stage)
    # Row `i` of `history` spans `epoch_boundaries[i]` to `epoch_boundaries[i + 1]` on the x-axis.
    epoch_boundaries = np.cumsum([0, *(row["images"] / images_per_epoch for row in history)])
    curves = ((metric_name, BLUE, "training"), (f"val_{metric_name}", ORANGE, "validation"))
    for stage_index, stage in enumerate(stages):
        row_indices = [index for index, row in enumerate(history) if row["stage"] == stage]
        for column, color, label in curves:
            if column in history[row_indices[0]]:
                values = [history[index][column] for index in row_indices]
                legend_label = label if stage == main_stage else "_"  # the legend omits the label "_"
                axes.plot(epoch_boundaries[1:][row_indices], values, ".-", color=color, label=legend_label)
        if stage != main_stage:
            start, end = epoch_boundaries[row_indices[0]], epoch_boundaries[row_indices[-1] + 1]
            gray_level = 0.86 + 0.07 * (stage_index % 2)
            axes.axvspan(start, end, color=str(gray_level), linewidth=0)
    if len(stages) > 1:
        axes.set_title(f"shaded: the {len(stages) - 1} other stages", loc="left", size=9, color="0.35")
    axes.set(xlabel="epochs", ylabel=metric_name, xlim=(0, None))
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False)
    return figure


def plot_reliability(bins: ReliabilityBins) -> Figure:
    """Plot a reliability diagram of `bins`. A marker's area increases with the fraction of predictions in its bin."""
    figure = Figure((4.2, 3.6))
    figure.subplots_adjust(left=0.16, bottom=0.14, right=0.97, top=0.97)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", color="0.6", label="calibrated")
    marker_areas = 8 + 400 * bins.counts / bins.counts.sum()
    axes.scatter(bins.mean_confidence, bins.observed_frequency, marker_areas, BLUE, alpha=0.8, clip_on=False, zorder=3)
    axes.set(xlabel="probability", ylabel="observed frequency", xlim=(0, 1), ylim=(0, 1))
    axes.legend(frameon=False, loc="upper left")
    return figure


def plot_study(title: str, rows: Rows) -> Figure:
    """Plot the mean and standard deviation of each variant's accuracy.

    If `rows` contain gradient norms or accuracies on shifted images, a second subplot shows them.
    """
    extra_metric = next((name for name in ("gradients", "shifted") if any(row.get(name) for row in rows)), None)
    height = 1.4 + 0.36 * len(rows)
    figure = Figure((13, max(3.5, height)) if extra_metric else (8, height), layout="constrained")
    axes = figure.add_subplot(1, 2 if extra_metric else 1, 1)
    y_positions = np.arange(len(rows))
    means = [np.nan if row["accuracy"] is None else 100 * row["accuracy"] for row in rows]
    stddevs = np.nan_to_num([100 * (row["spread"] or np.nan) for row in rows])
    axes.errorbar(means, y_positions, xerr=stddevs, fmt="o", color=BLUE, capsize=3, label="mean ± deviation")
    if any(row["paper_error"] for row in rows):
        paper_accuracies = [100 - (row["paper_error"] or np.nan) for row in rows]
        axes.plot(paper_accuracies, y_positions, "x", color=ORANGE, label="published, on CIFAR-10 at full budget")
    axes.set_yticks(y_positions, [row["variant"] for row in rows])
    axes.set(xlabel="held-out accuracy, %", title=title, ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", color="0.9")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower left", ncols=2, frameon=False, fontsize=8)
    if extra_metric:
        measured_rows = [row for row in rows if row[extra_metric]]
        _plot_extra_metric(figure.add_subplot(1, 2, 2), measured_rows, extra_metric)
    return figure


def _plot_extra_metric(axes: Any, rows: Rows, metric_name: str) -> None:
    first_x = 1 if metric_name == "gradients" else 0  # blocks are numbered from 1, and shifts start at 0
    for index, row in enumerate(rows):
        values = row[metric_name]
        line_style = ".-" if index < COLOR_CYCLE_LENGTH else ".--"
        axes.plot(first_x + np.arange(len(values)), values, line_style, label=row["variant"])
    if metric_name == "gradients":
        axes.set(xlabel="block", ylabel="gradient norm as fine-tuning starts", yscale="log")
    else:
        axes.set(xlabel="shift, pixels", ylabel="accuracy")
    axes.legend(fontsize=7, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def plot_search(rows: Rows, metric_name: str) -> Figure:
    """Plot the validation `metric_name` of each completed trial in `rows` against its multiply-adds."""
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    costs = [row["multiply_adds"] / 1e6 for row in rows]
    scores = [row[f"val_{metric_name}"] for row in rows]
    markers = axes.scatter(costs, scores, c=[row["epochs"] for row in rows])
    figure.colorbar(markers, label="epochs trained")
    for row, cost, score in zip(rows, costs, scores, strict=True):
        label = "default" if int(row["trial"]) == 0 else row["trial"]
        axes.annotate(label, (cost, score), (4, 3), textcoords="offset points", size=8)
    axes.set(xlabel="million multiply-adds per image", ylabel=f"validation {metric_name}")
    return figure
