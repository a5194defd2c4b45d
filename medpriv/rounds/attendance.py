"""Who took part in each round, and so who is asked in the next."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Self

from pydantic import Field

from medpriv.privacy.statement import Span
from medpriv.rounds.plan import Request, Round
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Spec


class Attendance(Spec):
    """It is saved with the coordinator's state, so a resumed run asks the same sites."""

    spans: tuple[Span, ...] = ()
    #: The sites that are no longer asked, each with the round that it missed.
    lost: dict[str, int] = Field(default_factory=dict)
    #: Those whose answers had no sums in the latest round, although nobody was lost in it.
    empty: tuple[str, ...] = ()

    def missing(self, asked: Collection[str], has_sums: Mapping[str, bool]) -> set[str]:
        """Return the sites to go on without.

        One answer without sums may be a stored one that can no longer be sent. A site that sends
        a second would cost a secure sum every round.
        """
        silent = {*asked} - has_sums.keys()
        return silent or {site for site in self.empty if has_sums.get(site) is False}

    def after(
        self, round_: Round, has_sums: Mapping[str, bool], missing: Collection[str], opened: bool
    ) -> Self:
        spans, number = [*self.spans], round_.number
        sites = tuple(sorted(site for site in has_sums if has_sums[site]))
        own = Span(round_.stage.name, number, number, sites, opened)
        if spans and replace(spans[-1], first=number, last=number) == own:
            own = replace(spans.pop(), last=number)
        lost = {site: at for site, at in self.lost.items() if site not in has_sums}
        empty = () if missing or opened else sorted(has_sums.keys() - sites)
        return type(self)(
            spans=(*spans, own), lost=lost | dict.fromkeys(sorted(missing), number), empty=empty
        )


def require_allowed(
    missing: Collection[str], fewest: Mapping[str, int | None], number: int
) -> None:
    """Stop at this round unless each remaining site has said that it allows so small a group."""
    if strict := [site for site, own in fewest.items() if own is None or own > len(fewest)]:
        names = ", ".join(sorted(missing))
        raise MedprivError(
            f"Round {number} lacks the sums of {names}, and policy.min_sites at "
            f"{', '.join(strict)} does not allow a secure sum of {len(fewest)} site(s). Nothing is "
            f"lost: run the study again when {names} can answer. Or have those sites lower "
            "policy.min_sites and answer this round again, which costs nothing. Sites that watch "
            "a folder do so when they delete their replies."
        )


def unopened(request: Request, missing: Collection[str]) -> MedprivError:
    """Explain why a secure sum of one round cannot go on."""
    names = ", ".join(sorted(missing))
    return MedprivError(
        f"The secure sum cannot be opened without {names}. Run the study again when every site "
        "can answer, with the keys that it began with; that costs nothing more. Asking again "
        f"without {names} is a new study in a new --output. It costs the patients of each site "
        f"that has answered another epsilon {request.epsilon:g} and delta {request.delta:g}, "
        "because the missing answers could still arrive. Each site's policy.min_sites must also "
        "allow it."
    )
