"""PATE: each site's teachers vote on public scans, and a student learns from the noisy labels."""

from medpriv.methods.pate.settings import PateGroups
from medpriv.rounds.method import Method

METHOD = Method(
    name="pate",
    parts={
        "request": "request:VoteRequest",
        "site": "site:PateSite",
        "coordinator": "coordinator:Pate",
        "forecast": "forecast:PateForecast",
        "later": "coordinator:LaterVote",
        "deal": "site:hands_at",
        "forget": "deal:forget",
    },
    purpose="PATE vote",
    how="Teacher models inside each site voted on public scans. Noise was added to the votes, and "
    "everything here was made from the noisy votes and the public scans.",
    sent="One sum of its teachers' compressed votes for each public scan that was voted on.",
    config=PateGroups,
    labels_public_scans=True,
    gives_styles=True,
    noises_heads=False,
    is_allowed_by_default=True,
    first_kind="vote request",
)
