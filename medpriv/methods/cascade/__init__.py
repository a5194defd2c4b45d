"""The cascade: patients and public scans take turns, so that patients pay for few numbers."""

from medpriv.rounds.method import Method

METHOD = Method(
    name="cascade",
    parts={
        "request": "request:CascadeRequest",
        "site": "site:CascadeSite",
        "coordinator": "coordinator:Cascade",
        "forecast": "forecast:CascadeForecast",
    },
    purpose="Cascade",
    how="A public, pretrained model described each scan. In each round, every patient gave a few "
    "hundred numbers that say how to improve an outline. These were capped and added up, and noise "
    "was added. Everything here was made from the noisy sums and the public scans.",
    sent="One sum of its patients' numbers in each round.",
    needs_backbone=True,
    model_defaults={"backbone": {"components": 1024}, "outline": {"level": 0.5}},
    is_allowed_by_default=True,
)
