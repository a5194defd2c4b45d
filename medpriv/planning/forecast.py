"""A study's forecast, in words."""

from medpriv.models.cost import in_bytes, in_time
from medpriv.planning.noise import noise_of
from medpriv.planning.outline import Outline
from medpriv.planning.references import reference_notes
from medpriv.planning.traffic import traffic_of
from medpriv.planning.work import Needs, needs_of


def describe(study: Outline, here: Needs) -> list[str]:
    """``here`` is what this machine's own part needs."""
    notes = [f"On this machine's processor, expect {_in_words(here)}."]
    if traffic := traffic_of(study):
        if study.train.count:
            largest = max(study.sites, key=study.sites.__getitem__)
            alone = needs_of(study, [largest], coordinating=False)
            notes.append(f"The largest site alone, on a machine like this: {_in_words(alone)}.")
        received, sent = map(in_bytes, traffic)
        notes.append(f"Each site receives about {received}, and sends {sent}.")
    return notes + reference_notes(study.recipe, noise_of(study).ratio)


def _in_words(needs: Needs) -> str:
    return (
        f"about {in_time(needs.seconds)}, {in_bytes(needs.memory)} of memory and "
        f"{in_bytes(needs.scratch + needs.kept)} of disk ({in_bytes(needs.scratch)} is scratch)"
    )
