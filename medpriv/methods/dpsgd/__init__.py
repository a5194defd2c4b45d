"""DP-SGD on one machine: on all the patients pooled, or at each site."""

from medpriv.methods.dpsgd.settings import DpsgdGroups
from medpriv.report.wording import BY_GRADIENTS
from medpriv.rounds.method import NO_SECURE_SUM, Method

METHOD = Method(
    name="dpsgd",
    parts={
        "request": "request:DpsgdRequest",
        "site": "site:DpsgdSite",
        "coordinator": "coordinator:Dpsgd",
        "forecast": "forecast:DpsgdForecast",
        "audit": "audit:callback_trial",
    },
    purpose="DP-SGD",
    how=BY_GRADIENTS,
    sent="The weights of a model that it trained with noise.",
    config=DpsgdGroups,
    refused_trusts=NO_SECURE_SUM,
    by_rounds=False,
    gives_styles=True,
)
