"""An evaluation as a picture. Needs matplotlib, from the `plot` extra."""

import numpy as np

from ailia_py.errors import UnsupportedError

from .evaluation import Evaluation

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ModuleNotFoundError as error:
    raise UnsupportedError("a plot needs matplotlib: pip install matplotlib") from error

__all__ = ["plot_evaluation", "plot_formats"]


def plot_formats() -> list[str]:
    return sorted(Figure().canvas.get_supported_filetypes())


def plot_evaluation(result: Evaluation, title: str = "") -> Figure:
    """Perplexity by window and, for a comparison, the KL divergence and the error by layer."""
    against = result.against
    count = 1 if against is None else 2 + bool(against.layer_errors)
    figure = Figure(figsize=(1 + 4 * count, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    panels = [figure.add_subplot(1, count, index + 1) for index in range(count)]

    windows = np.arange(1, len(result.window_perplexities) + 1)
    running = np.exp(np.log(result.window_perplexities).cumsum() / windows)
    panels[0].plot(windows, result.window_perplexities, "o", markersize=3, label="each window")
    panels[0].plot(windows, running, label="so far")
    panels[0].legend()
    _label(panels[0], f"Perplexity: {result.perplexity.value:.3f}", "window")
    if against is None:
        return figure

    panels[1].plot(list(against.kl_percentiles), list(against.kl_percentiles.values()))
    panels[1].set_yscale("symlog", linthresh=1e-4)  # equal predictions give zero
    _label(
        panels[1], f"KL divergence: {against.kl_divergence.value:.3g} nats", "percentile of tokens"
    )
    if against.layer_errors:
        panels[2].bar(range(len(against.layer_errors)), against.layer_errors)
        panels[2].yaxis.set_major_formatter(PercentFormatter(1))
        _label(panels[2], "Error of each layer's output", "layer")
    return figure


def _label(panel: Axes, title: str, across: str) -> None:
    panel.set(title=title, xlabel=across, axisbelow=True)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.grid(alpha=0.3)
