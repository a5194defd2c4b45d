"""The reference: all patients pooled, with no noise."""

from medpriv.rounds.method import NO_SECURE_SUM, Method, MethodConfig


class _Pooled(MethodConfig):
    """It has no settings of its own."""

    @property
    def is_pooled(self) -> bool:
        return True


METHOD = Method(
    name="nonprivate",
    parts={"site": "site:PlainSite", "coordinator": "coordinator:Plain"},
    purpose="Training without noise",
    how="All patients were pooled and no noise was added.",
    sent="",
    config=_Pooled,
    refused_trusts=NO_SECURE_SUM,
    by_rounds=False,
    is_private=False,
    noises_heads=False,
)
