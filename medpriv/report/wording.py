"""A statement in words that a privacy officer can use."""

import math
from collections.abc import Mapping
from typing import Any

METHODS = {
    "pate": "Teacher models inside each site voted on public scans. Noise was added to the votes, "
    "and everything here was made from the noisy votes and the public scans.",
    "dpsgd": "At every training step, each patient's influence was capped and noise was added.",
    "federated": "Each site computed model updates from its own patients, capped each patient's "
    "influence and added noise. Only the noisy updates left the sites.",
    "nonprivate": "All patients were pooled and no noise was added.",
}


def who_was_trusted(statement: Mapping[str, Any]) -> str:
    if not statement["private"]:
        return "Everyone who receives this release must be trusted with the patients' data."
    trusted = []
    if statement.get("one_machine", True):
        trusted.append("Whoever ran the study, because every site's scans were on their machine.")
    if statement["trust"] == "aggregator":
        trusted.append("One aggregator, who saw each site's votes before the noise was added.")
    return " ".join(trusted) or (
        "Nobody outside a patient's own site. Each site added its own noise before anything left "
        "it. The figures here are those that the sites reported."
    )


def best_guess_percent(epsilon: float, delta: float) -> str:
    """Bound the accuracy of telling a record from an empty one, at even odds. It rounds up."""
    accuracy = (1 + delta * math.exp(-epsilon)) / (1 + math.exp(-epsilon))
    return f"{min(math.ceil(accuracy * 1e4), 10_000) / 100:g}%"
