"""One private run: its schedule, its account, and the noisy gradient of each step."""

from collections.abc import Iterator

import torch

from medpriv.dpsgd.cohort import Cohort
from medpriv.dpsgd.gradients import Objective
from medpriv.dpsgd.importance import Importance
from medpriv.dpsgd.lots import Lots
from medpriv.dpsgd.ranks import Ranks
from medpriv.dpsgd.schedules import Schedule
from medpriv.dpsgd.seeding import global_streams_kept
from medpriv.privacy.account import Account
from medpriv.privacy.events import Event
from medpriv.privacy.mechanism import Bound, Gaussian, noisy_sum
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.records import Position
from medpriv.support.errors import BudgetError


class PrivateRun:
    """Draws lots from a cohort, and returns their noisy gradients until the budget is spent.

    Only the first process has an ``account``.
    """

    def __init__(
        self,
        schedule: Schedule,
        cohort: Cohort,
        account: Account | None,
        ranks: Ranks,
        randomness: Randomness,
    ) -> None:
        self.schedule, self._account = schedule, account
        self._ranks, self.randomness = ranks, randomness
        settings, self._importance = schedule.plan.settings, None
        radius = settings.max_grad_norm
        self._bound = Bound(radius, normalise=settings.clipping == "normalised")
        rate, most_items = schedule.plan.rate, settings.items_per_patient
        self.lots = Lots(cohort, rate, randomness, shard=ranks.shard, items_per_patient=most_items)
        if settings.sampling == "importance":
            self._importance = Importance(settings.max_grad_norm, randomness)
        self.position = Position()
        #: The next step's noise, fixed before its lot is read. ``None`` when the budget is spent.
        self.multiplier: float | None = None

    def plan_next(self, parameters: int) -> None:
        """Go on from the ledger's count, which may be ahead of a checkpoint's."""

        def plan() -> tuple[Position, float | None]:
            assert self._account is not None
            position = self._account.position()
            return position, self.schedule.multiplier(position, parameters)

        self.position, self.multiplier = self._ranks.from_first(plan)

    def lot_gradients(self, objective: Objective) -> Iterator[torch.Tensor]:
        """Draw a lot, and yield its patients' raw gradients for ``noisy_gradient``."""
        with global_streams_kept(objective.layout.device):
            lot, importance = self.lots.draw(), self._importance
            for block in objective.gradients(importance.thin(lot) if importance else lot):
                yield importance.weigh(block) if importance else block.rows

    def noisy_gradient(self, gradients: Iterator[torch.Tensor], size: int) -> torch.Tensor:
        """Clip, charge and noise a lot's (patients, size) blocks; divide by the expected lot."""
        schedule, bound, event = self.schedule, self._bound, self._next_event()
        contributions = (block[:, None] for block in gradients)
        if self._account is None:
            self._ranks.add_to_first(bound.total(contributions, (1, size)))
            noisy = torch.empty(size, dtype=torch.float32)
        else:
            noise = Gaussian(self.randomness, schedule.norm_share, self._ranks.add_to_first)
            sums = noisy_sum(contributions, (1, size), bound, noise, event, self._account)[0]
            noisy = sums[:size]
            if schedule.norm_share:
                norm = float(sums[size]) / bound.radius
                schedule.observe(self.position.released, norm, event.noise_multiplier)
        return self._ranks.copy_from_first(noisy).div_(schedule.plan.rate * schedule.plan.patients)

    def _next_event(self) -> Event:
        if self.multiplier is None:
            raise BudgetError("The privacy budget is spent; no further step can be taken.")
        return Event(self.schedule.plan.rate, self.multiplier)
