"""How much a mask needs a reader's eye, and why."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Review:
    """What a model has to say about one scan and its mask."""

    #: Between 0 and 1. Look at the highest first. It ranks masks, and is not a probability.
    score: float
    #: One sentence for each thing that is plainly amiss.
    signs: tuple[str, ...] = ()
    #: Why the scan is of another kind than the model knows, even if it was labelled anyway.
    refusal: str | None = None
