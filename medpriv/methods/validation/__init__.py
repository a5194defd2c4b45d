"""Validation: a noisy mean Dice of a few models, on patients whom they were not trained on."""

from medpriv.rounds.method import Method

METHOD = Method(
    name="validation",
    parts={
        "request": "request:ValidationRequest",
        "site": "site:ValidationSite",
        "coordinator": "coordinator:Validation",
        "forecast": "forecast:ValidationForecast",
    },
    purpose="Validation",
    how="Each site scored the models on its validation patients. The scores were added up, noise "
    "was added, and everything here was made from the noisy sum.",
    sent="One sum of its validation patients' Dice scores.",
    split="validation",
    first_kind="validation request",
)
