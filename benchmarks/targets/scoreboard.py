"""Figures beside their yardsticks and targets, as a table and as a chart."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

COLOURS = {"met": "#2a7f62", "missed": "#c8553d", "measured": "#3d6ec8", "failed": "#666666"}
LESS_IS_BETTER = "s", "ms", "GB"


@dataclass
class Score:
    """One measured row of the table.

    `target` is for figure / yardstick: a floor for rates, and a ceiling for time and memory.
    A row with `faults`, such as dropped frames, misses whatever its ratio.
    """

    row: str
    work: str
    against: str
    target: float | None
    unit: str
    job_flags: str
    figure: float | None = None
    yardstick: float | None = None
    remark: str = ""
    faults: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        return self.figure / self.yardstick if self.figure and self.yardstick else None

    @property
    def share_of_target(self) -> float | None:
        """Over 1 is better than the target, whatever the unit."""
        if self.ratio is None or self.target is None:
            return None
        return self.target / self.ratio if self.unit in LESS_IS_BETTER else self.ratio / self.target

    @property
    def verdict(self) -> str:
        if self.ratio is None:
            return "failed"
        if self.faults:
            return "missed"
        if self.target is None:
            return "measured"
        return "met" if self.share_of_target >= 1 else "missed"

    @property
    def title(self) -> str:
        return f"{self.work} ({self.job_flags})" if self.job_flags else self.work

    @property
    def goal(self) -> str:
        if self.target is None:
            return "none"
        return f"{self.target:g} or {'less' if self.unit in LESS_IS_BETTER else 'more'}"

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
        "; ".join(filter(None, [*score.faults, score.remark])),
    ]


def line(score: Score) -> str:
    return f"row {score.row}: {' | '.join(_cells(score))}"


def table(scores: list[Score]) -> str:
    """Markdown, aligned so that it reads in a terminal too. Reasons for failures follow it."""
    headings = ["Work", "Figure", "Yardstick", "Ratio", "Target", "Result", "Remarks"]
    rows = [headings, *map(_cells, scores)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    errors = dict.fromkeys(error for score in scores for error in score.errors)
    return "\n\n".join(["\n".join(lines), *errors])


def draw_chart(scores: list[Score], title: str, path: Path) -> None:
    """Targets run from 0.6 to 7, so each bar is scaled to its own. Without one there is no bar."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(10, 1.1 + 0.5 * len(scores)), layout="constrained")
    axes, shares = figure.subplots(), [score.share_of_target or 0 for score in scores]
    places = range(len(scores))
    axes.barh(places, shares, 0.6, color=[COLOURS[score.verdict] for score in scores])
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    for place, score in enumerate(scores):
        outcome = f"{score.ratio:.3f}, {score.verdict}" if score.ratio else "not measured"
        axes.text(
            1.01,
            place,
            f"{outcome}\n{score.faults[0] if score.faults else f'target {score.goal}'}",
            color=COLOURS[score.verdict],
            verticalalignment="center",
            transform=axes.get_yaxis_transform(),
        )
    axes.set_yticks(places, [f"{score.title}\nagainst {score.against}" for score in scores])
    axes.set_ylim(len(scores) - 0.5, -0.5)
    # A delay far below its limit would dwarf the other bars.
    axes.set_xlim(0, 1.05 * min(2, max(1, *shares)))
    axes.set(title=title, xlabel="Share of the target reached (longer is better)")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text and ids stay the same, so that a new chart is a small diff.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "targets"}):
        figure.savefig(path, metadata={"Date": None})
