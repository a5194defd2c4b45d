"""Federated training: in each round, every site gives a noisy gradient of one network."""

from medpriv.methods.federated.settings import FederatedGroups
from medpriv.rounds.method import Method

METHOD = Method(
    name="federated",
    parts={
        "request": "request:FederatedRequest",
        "site": "site:FederatedSite",
        "coordinator": "coordinator:Federated",
        "forecast": "forecast:FederatedForecast",
    },
    purpose="Federated training",
    how="Each site computed model updates from its own patients, capped each patient's influence "
    "and added noise. Only the noisy updates left the sites.",
    sent="One sum of its patients' model updates in each round.",
    config=FederatedGroups,
    refused_trusts={
        "aggregator": "raw gradients would leave in every round. Use trust: site, or secure_sum, "
        "which with colluders: 0 has an aggregator's noise"
    },
    is_allowed_by_default=True,
)
