"""Figures beside their yardsticks and targets, as a table and as a chart."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

COLOURS = {"met": "#2a7f62", "missed": "#c8553d", "failed": "#666666"}


@dataclass
class Score:
    """One measured row of the table.

    `target` is for figure / yardstick: a floor for rates, and a ceiling for seconds.
    """

    row: str
    work: str
    against: str
    target: float
    unit: str
    job_flags: str
    figure: float | None = None
    yardstick: float | None = None
    errors: list[str] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        return self.figure / self.yardstick if self.figure and self.yardstick else None

    @property
    def share_of_target(self) -> float | None:
        """Over 1 is better than the target, whatever the unit."""
        if self.ratio is None:
            return None
        return self.target / self.ratio if self.unit == "s" else self.ratio / self.target

    @property
    def verdict(self) -> str:
        if self.share_of_target is None:
            return "failed"
        return "met" if self.share_of_target >= 1 else "missed"

    @property
    def title(self) -> str:
        return f"{self.work} ({self.job_flags})" if self.job_flags else self.work

    @property
    def goal(self) -> str:
        return f"{self.target:g} or {'less' if self.unit == 's' else 'more'}"

    def as_json(self) -> dict:
        return asdict(self) | {"ratio": self.ratio, "verdict": self.verdict}


def _amount(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{value:,.{int(value < 100)}f} {unit}"


def _cells(score: Score) -> list[str]:
    return [
        score.title,
        _amount(score.figure, score.unit),
        f"{score.against}: {_amount(score.yardstick, score.unit)}",
        "-" if score.ratio is None else f"{score.ratio:.3f}",
        score.goal,
        score.verdict,
    ]


def line(score: Score) -> str:
    return f"row {score.row}: {' | '.join(_cells(score))}"


def table(scores: list[Score]) -> str:
    """Markdown, aligned so that it reads in a terminal too. Reasons for failures follow it."""
    rows = [["Work", "Figure", "Yardstick", "Ratio", "Target", "Result"], *map(_cells, scores)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    errors = dict.fromkeys(error for score in scores for error in score.errors)
    return "\n\n".join(["\n".join(lines), *errors])


def draw_chart(scores: list[Score], title: str, path: Path) -> None:
    """Targets run from 0.6 to 7, so each bar is scaled to its own."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 1.1 + 0.5 * len(scores)), layout="constrained")
    axes, shares = figure.subplots(), [score.share_of_target or 0 for score in scores]
    places = range(len(scores))
    axes.barh(places, shares, 0.6, color=[COLOURS[score.verdict] for score in scores])
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    for place, score in enumerate(scores):
        outcome = f"{score.ratio:.3f}, {score.verdict}" if score.ratio else "not measured"
        axes.text(
            1.01,
            place,
            f"{outcome}\ntarget {score.goal}",
            color=COLOURS[score.verdict],
            verticalalignment="center",
            transform=axes.get_yaxis_transform(),
        )
    axes.set_yticks(places, [f"{score.title}\nagainst {score.against}" for score in scores])
    axes.set_ylim(len(scores) - 0.5, -0.5)
    axes.set_xlim(0, 1.05 * max(1, *shares))
    axes.set(title=title, xlabel="Share of the target reached (longer is better)")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text and ids stay the same, so that a new chart is a small diff.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "targets"}):
        figure.savefig(path, metadata={"Date": None})
