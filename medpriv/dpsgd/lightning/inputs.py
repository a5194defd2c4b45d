"""What a fit's ``training_step`` feeds a network, for checks. None of it may be kept."""

from contextlib import suppress
from itertools import islice
from typing import Any, NoReturn

import torch

from medpriv.dpsgd.gradients import plain
from medpriv.dpsgd.lightning.pipeline import Pipeline
from medpriv.dpsgd.lightning.steps import Fit
from medpriv.dpsgd.patching import patched
from medpriv.dpsgd.seeding import global_streams_kept

_PATIENTS = 16


class _Seen(BaseException):
    """Leaves the step, past any ``except Exception`` in it."""


def network_inputs(fit: Fit, network: torch.nn.Module) -> list[torch.Tensor]:
    """Return the first input that the network gets from each of the first patients."""
    assert fit.run is not None
    pipeline, seen = Pipeline(fit.trainer, fit.module, set()), []
    pipeline.keep_from(fit.cohort)

    def note(inputs: Any) -> NoReturn:
        seen.append(plain(inputs).detach().float().cpu())
        raise _Seen

    with global_streams_kept(), patched(fit.module, "log", lambda *_, **__: None):
        for patient in islice(fit.run.lots.everyone(), _PATIENTS):
            with suppress(_Seen), pipeline.copies(patient.index) as copier:
                vars(copier(network))["forward"] = note
                list(pipeline.losses(copier, patient.batches))
    return seen
