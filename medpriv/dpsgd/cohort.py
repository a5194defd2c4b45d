"""Which of a DataLoader's items belong to which patient."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from monai import data as monai_data
from torch.utils import data

from medpriv._errors import MedprivError

# These visit every item evenly, so Poisson sampling of patients can stand in for them.
_EVEN_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.DistributedSampler,
    monai_data.DistributedSampler,
)


@dataclass(frozen=True)
class Cohort:
    loader: data.DataLoader[Any]
    #: Each patient's dataset indices.
    patients: list[list[int]]
    batch_size: int


def plain_ids(patient_ids: Any) -> list[Hashable]:
    """Turn IDs into plain values. Elements of a tensor would each count as another person."""
    if isinstance(patient_ids, str | dict | set):
        raise MedprivError("patient_ids must be a sequence with one ID per dataset item.")
    ids = [value.tolist() if hasattr(value, "tolist") else value for value in patient_ids]
    for index, value in enumerate(ids):
        by_identity = type(value).__hash__ in (None, object.__hash__)
        if by_identity or value is None or value != value:
            raise MedprivError(f"patient_ids[{index}] is missing, or is not a string or number.")
    return ids


def find_cohort(loader: object, patient_ids: Sequence[Hashable] | None) -> Cohort:
    if not isinstance(loader, data.DataLoader):
        raise MedprivError("DifferentialPrivacy needs exactly one training DataLoader.")
    _check_dataset(loader.dataset)
    size = len(loader.dataset)  # type: ignore[arg-type]
    if patient_ids is not None and len(patient_ids) != size:
        raise MedprivError(
            f"patient_ids has {len(patient_ids)} entries but the training dataset has {size} "
            "items. Give one ID per item, in the dataset's order."
        )
    sampler, batch_size = loader.sampler, 1
    if (batches := loader.batch_sampler) is not None:
        if type(batches) is not data.BatchSampler:
            raise _sampler_error(batches)
        sampler, batch_size = batches.sampler, batches.batch_size
    patients: dict[Hashable, list[int]] = {}
    for index in _included(sampler, size):
        patients.setdefault(index if patient_ids is None else patient_ids[index], []).append(index)
    if not patients:
        raise MedprivError("The training DataLoader is empty.")
    return Cohort(loader, list(patients.values()), batch_size)


def _check_dataset(dataset: object) -> None:
    if isinstance(dataset, data.IterableDataset | monai_data.SmartCacheDataset):
        raise MedprivError(
            f"{type(dataset).__name__} does not keep each item at a fixed index, so patients "
            "cannot be sampled from it. Use a map-style dataset, such as MONAI's CacheDataset."
        )
    wrapped = [getattr(dataset, name, None) for name in ("dataset", "data")]
    several = dataset.datasets if isinstance(dataset, data.ConcatDataset) else []
    for inner in (*wrapped, *several):
        if isinstance(inner, data.Dataset):
            _check_dataset(inner)


def _included(sampler: Any, size: int) -> Sequence[int]:
    if type(sampler) in _EVEN_SAMPLERS:
        source = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
        return range(min(size, len(source)))  # type: ignore[arg-type]
    if type(sampler) is data.SubsetRandomSampler:
        sampler = sampler.indices
    elif not isinstance(sampler, list | tuple | range):
        raise _sampler_error(sampler)
    return sorted({range(size)[int(index)] for index in sampler})


def _sampler_error(sampler: object) -> MedprivError:
    return MedprivError(
        f"{type(sampler).__name__} cannot be combined with DifferentialPrivacy, which samples "
        "all patients alike. Remove it; to train on part of a dataset, use SubsetRandomSampler."
    )
