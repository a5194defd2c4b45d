"""Which of a DataLoader's items belong to which patient."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from monai import data as monai_data
from torch.utils import data

from medpriv.dpsgd.ids import IdReader, PatientIds, read_id
from medpriv.dpsgd.loading import Source, load
from medpriv.dpsgd.seeding import global_streams_kept
from medpriv.support.errors import MedprivError

# These visit every item evenly, so Poisson sampling of patients can stand in for them.
_EVEN_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.DistributedSampler,
    monai_data.DistributedSampler,
)


@dataclass(frozen=True)
class Cohort:
    """A loader's items, grouped by patient."""

    loader: data.DataLoader[Any]
    #: Each patient's dataset indices.
    patients: list[list[int]]
    ids: list[Hashable]
    batch_size: int
    #: Set if items carry their IDs, which are then checked whenever they are loaded.
    reader: IdReader | None = None
    #: The names of what loading changes in this process, by its ID or by its owner's ID and name.
    #: ``check_items`` fills it.
    changed_by_loading: dict[Hashable, str] = field(default_factory=dict)
    #: Keeps those objects alive, so that no others get their IDs.
    watched: list[object] = field(default_factory=list)
    #: How many more the run began with, who have withdrawn since. They are empty records.
    empty: int = 0

    @property
    def count(self) -> int:
        return len(self.patients) + self.empty

    def without(self, places: Collection[int], empty: int) -> "Cohort":
        if not (kept := [at for at in range(len(self.ids)) if at not in places]):
            raise MedprivError("Every patient of the training DataLoader has withdrawn.")
        patients, ids = [self.patients[at] for at in kept], [self.ids[at] for at in kept]
        return replace(self, patients=patients, ids=ids, empty=empty)


def find_cohort(loader: object, given: PatientIds | None) -> Cohort:
    """Without IDs, each item is a patient."""
    if not isinstance(loader, data.DataLoader):
        raise MedprivError("DifferentialPrivacy needs exactly one training DataLoader.")
    _check_dataset(loader.dataset)
    size = len(loader.dataset)  # type: ignore[arg-type]
    if isinstance(given, list) and len(given) != size:
        raise MedprivError(
            f"patient_ids has {len(given)} entries but the training dataset has {size} "
            "items. Give one ID per item, in the dataset's order."
        )
    sampler, batch_size = loader.sampler, 1
    if (batches := loader.batch_sampler) is not None:
        if type(batches) is not data.BatchSampler:
            raise _sampler_error(batches)
        sampler, batch_size = batches.sampler, batches.batch_size
    indices, reader = _included(sampler, size), None
    ids: Sequence[Hashable]
    if given is None:
        ids = indices
    elif isinstance(given, list):
        ids = [given[index] for index in indices]
    else:
        with global_streams_kept():
            reader, ids = given, list(load(loader, partial(_load_id, given), indices))
    patients: dict[Hashable, list[int]] = {}
    for index, patient in zip(indices, ids, strict=True):
        patients.setdefault(patient, []).append(index)
    if not patients:
        raise MedprivError("The training DataLoader is empty.")
    return Cohort(loader, list(patients.values()), list(patients), batch_size, reader)


def _load_id(reader: IdReader, source: Source, index: int) -> Hashable:
    (item,) = source.items([index], seed=index)
    return read_id(reader, item, index)


def datasets_in(dataset: object) -> Iterator[object]:
    """Yield a dataset and those that it wraps."""
    yield dataset
    wrapped = [getattr(dataset, name, None) for name in ("dataset", "data")]
    several = dataset.datasets if isinstance(dataset, data.ConcatDataset) else []
    for inner in (*wrapped, *several):
        if isinstance(inner, data.Dataset):
            yield from datasets_in(inner)


def _check_dataset(whole: object) -> None:
    for dataset in datasets_in(whole):
        if isinstance(dataset, data.IterableDataset | monai_data.SmartCacheDataset):
            raise MedprivError(
                f"{type(dataset).__name__} does not keep each item at a fixed index, so patients "
                "cannot be sampled from it. Use a map-style dataset, such as MONAI's CacheDataset."
            )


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
