"""The study's table and chart. Intervals are 95%, by Student's t over the seeds."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from rlhf.reporting.intervals import Estimate, of_mean
from study.tables import markdown
from study.variants import method_of

Records = list[dict[str, Any]]


def _by_method(records: Records) -> dict[str, Records]:
    names = dict.fromkeys(record["method"] for record in records)
    return {name: [record for record in records if record["method"] == name] for name in names}


def _points(estimate: Estimate, sign: str = "") -> str:
    mean = f"{100 * estimate.mean:{sign}.1f}"
    return mean if estimate.low is None else f"{mean} ± {100 * (estimate.mean - estimate.low):.1f}"


def difference(runs: Records, others: Records) -> Estimate:
    """Return how much higher the runs end than the others, seed by seed.

    Runs with one seed meet the prompts in the same order, so pairing them removes some noise.
    """
    by_seed = {other["seed"]: other["after"] for other in others}
    return of_mean([run["after"] - by_seed[run["seed"]] for run in runs])


def table(records: Records) -> str:
    """Return a Markdown table of held-out scores, in percent.

    A method is compared with GRPO, and an ablation with its method, if the records have that.
    """
    columns = {"after": "Sampled", "greedy_after": "Greedy", "longer_after": "Longer problems"}
    columns |= {"truncated_after": "Cut off"}
    before = [f"{100 * records[0][key.replace('after', 'before')]:.1f}" for key in columns]
    rows = [["Method", "Learning rate", *columns.values(), "Difference", "Seconds a step"]]
    rows.append(["Before", "", *before, "", ""])
    by_method = _by_method(records)
    for name, runs in by_method.items():
        cells = [_points(of_mean([run[key] for run in runs])) for key in columns]
        other = "grpo" if name == method_of(name) else method_of(name)
        is_compared = other != name and other in by_method
        cells.append(_points(difference(runs, by_method[other]), "+") if is_compared else "")
        seconds = median(run["seconds"] / run["steps"] for run in runs)
        rows.append([f"`{name}`", f"{runs[0]['learning_rate']:g}", *cells, f"{seconds:.1f}"])
    return markdown(rows)


def draw(records: Records, path: Path) -> None:
    """Save a chart of each method's accuracy against the tokens that it has sampled."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for name, runs in _by_method(records).items():
        parts = zip(*(run["curve"] for run in runs), strict=True)
        means, lows, highs = zip(*(of_mean([100 * x for x in part]) for part in parts), strict=True)
        width = runs[0]["token_budget"] / len(means) / 1000
        middles = [(part + 0.5) * width for part in range(len(means))]
        (line,) = axes.plot(middles, means, label=name)
        if len(runs) > 1:
            axes.fill_between(middles, lows, highs, color=line.get_color(), alpha=0.12, lw=0)
    axes.set(xlabel="Thousands of sampled tokens", ylabel="Samples that are right, %")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=110)
