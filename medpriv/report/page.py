"""One offline HTML page, built only from values that may be shared."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from medpriv.privacy.attacker import best_chances
from medpriv.privacy.site_statement import SiteStatement
from medpriv.privacy.statement import Statement
from medpriv.report.record import Record
from medpriv.report.scores import NoisyScore, Score
from medpriv.report.wording import WITHDRAWAL, is_from_callback, percent, what_left, who_was_trusted
from medpriv.volumes.pictures import COLOURS

SCORE_NAMES = {
    "test": "Model on the test split",
    "labels": "Released labels against public masks",
    "styles": "Each site's own style on its test patients",
}


def render_report(
    statement: Statement,
    scores: Mapping[str, Score],
    overlays: Mapping[str, bytes],
    validated: Sequence[NoisyScore] = (),
    record: Record | None = None,
    caveat: str = "",
) -> str:
    """``overlays`` holds PNG pictures of public scans, by caption."""
    templates = Environment(
        loader=PackageLoader("medpriv.report", "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["png"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    templates.filters["percent"] = percent
    validation = {f"{name}, validation": site for name, site in statement.validation.items()}
    return templates.get_template("page.html").render(
        statement=statement,
        method=statement.how,
        record=record or Record(),
        left=what_left(statement),
        trusted=who_was_trusted(statement),
        withdrawal=WITHDRAWAL,
        callback=is_from_callback(statement),
        stopped_early=any(len(s.runs) == 1 and s.runs[0].planned for s in statement.sites.values()),
        chances=best_chances(statement) if statement.private else None,
        chart=_noise_chart(statement.sites) if statement.private and statement.sites else None,
        groups=[*statement.sites.items(), *validation.items()],
        validated=validated,
        scores={SCORE_NAMES[name]: score for name, score in scores.items()},
        overlays=overlays,
        caveat=caveat,
    )


def _noise_chart(sites: Mapping[str, SiteStatement]) -> bytes:
    """Draw each noisy sum's noise multiplier. Sites with the same schedule share a line."""
    from matplotlib.figure import Figure  # Slow to import, and only a study's end needs it.
    from matplotlib.ticker import MaxNLocator

    schedules = defaultdict(list)
    for name, site in sites.items():
        schedules[tuple((e.noise_multiplier, e.count) for e in site.events)].append(name)
    figure = Figure(figsize=(7.4, 2.3))
    axis, highest = figure.add_axes((0.1, 0.21, 0.89, 0.75)), 0.0
    for index, (events, names) in enumerate(item for item in schedules.items() if item[0]):
        levels, counts = zip(*events, strict=True)
        label = "Every site" if len(schedules) == 1 else " " + ", ".join(names)[:40]
        edges, colour = np.cumsum([0, *counts]), COLOURS[(index - 1) % len(COLOURS)]
        axis.stairs(levels, edges, baseline=None, label=label, color=colour, linewidth=2)
        highest = max(highest, *levels)
    axis.set(xlabel="Noisy sums, in order", ylabel="Noise multiplier", ylim=(0, 1.2 * highest or 1))
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.spines[["top", "right"]].set_visible(False)
    if highest and len(sites) > 1:
        for text in axis.legend(frameon=False, loc="lower left").get_texts():
            text.set_parse_math(False)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=140, metadata={"Software": None})
    return buffer.getvalue()
