"""Training batches for DP-SGD, one patient at a time."""

from collections.abc import Sequence

import numpy as np
from torch.utils.data import DataLoader, Dataset

from medpriv.models.patches import Batch, PatchSampler
from medpriv.models.settings import NetworkSpec, TrainingSpec
from medpriv.volumes.store import StoredScan


class PatientPatches(Dataset[Batch]):
    """One item per patient: a batch of patches from their scans, or nothing for an empty record."""

    def __init__(
        self, patients: Sequence[Sequence[StoredScan]], sampler: PatchSampler, count: int
    ) -> None:
        self.patients, self.sampler, self.count = patients, sampler, count
        self.rng = np.random.default_rng()  # The private step reseeds it for every patient.

    def __len__(self) -> int:
        return len(self.patients)

    def __getitem__(self, index: int) -> Batch:
        scans = self.patients[index]
        return self.sampler.batch(scans, self.count, self.rng) if scans else {}


def patient_loader(
    patients: Sequence[Sequence[StoredScan]], network: NetworkSpec, training: TrainingSpec
) -> DataLoader[Batch]:
    sampler = PatchSampler(network.patch, training)
    return DataLoader(PatientPatches(patients, sampler, training.batch_size), batch_size=None)
