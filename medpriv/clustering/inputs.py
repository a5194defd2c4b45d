"""Checking the arrays that a user gives to ``LabelClustering``."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from medpriv.clustering.cases import Array, Reports
from medpriv.support.errors import MedprivError

Feedback = Mapping[int, tuple[int, Any]]


def read_cases(
    predictions: Any, present: Any, feedback: Feedback | None, *, masks: bool
) -> Iterator[Reports]:
    """Yield one case at a time, so that ``predictions`` may be a sequence that reads files."""
    try:
        count = len(predictions)
        clients = len(predictions[0]) if present is None else len(present[0])
    except (TypeError, IndexError):
        count = clients = 0
    if not count or not clients:
        raise MedprivError(
            "predictions must have the shape (cases, clients, ...), with some of each."
        )
    here = np.ones((count, clients), bool) if present is None else to_numpy(present).astype(bool)
    if here.shape != (count, clients):
        raise MedprivError(f"present must have the shape {(count, clients)}, not {here.shape}.")
    corrections = {int(case): correction for case, correction in (feedback or {}).items()}
    for case, (client, _) in corrections.items():
        if not (0 <= case < count and 0 <= client < clients):
            raise MedprivError(
                f"feedback names case {case} and client {client}, which is no report."
            )
    for index, flags in enumerate(here):
        given = predictions[index]
        if len(given) != clients:
            raise MedprivError(f"Case {index} has {len(given)} clients, not {clients}.")
        client, correction = corrections.get(index, (-1, None))
        raw = [*(given[k] if flag else None for k, flag in enumerate(flags)), correction]
        reports = [None if r is None else _checked(r, index, masks=masks) for r in raw]
        shapes = sorted({report.shape for report in reports if report is not None})
        if not shapes:
            raise MedprivError(f"No client is present in case {index}.")
        if len(shapes) > 1:
            raise MedprivError(f"Case {index} has labels on different grids: {shapes}.")
        yield Reports(reports, int(client))


def to_numpy(values: Any) -> Array:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
    return np.asarray(values)


def _checked(report: Any, case: int, *, masks: bool) -> Array:
    values = to_numpy(report)
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise MedprivError(
            f"Case {case} holds values that are not finite numbers. Mark absent clients in present."
        )
    if not masks:
        return values
    if not values.ndim or not values.size:
        raise MedprivError(f"Case {case} holds no masks. For numbers, use error_model='gaussian'.")
    if values.dtype in (np.uint8, np.bool_):
        return values.view(np.uint8)
    labels = np.rint(values)
    if values.min() < 0 or values.max() > 255 or (values.max() > 1 and (labels != values).any()):
        raise MedprivError(f"Case {case}: a mask holds labels 0, 1, 2, ..., or one probability.")
    return labels.astype(np.uint8)
