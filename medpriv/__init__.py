"""Train one MRI segmentation model across hospitals, with differential privacy per patient.

The names in ``__all__`` are the public Python interface. Subpackages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from medpriv.support.errors import BudgetError, MedprivError

if TYPE_CHECKING:
    from medpriv.api import adapt_model, load_model, run_study
    from medpriv.clustering.estimator import LabelClustering
    from medpriv.dpsgd.lightning.callback import DifferentialPrivacy
    from medpriv.dpsgd.lightning.refusals import replace_batch_norm
    from medpriv.preprocessing import Preprocessing
    from medpriv.sampling.kmeans import private_kmeans
    from medpriv.volumes.manifest import masks_by_patient

__version__ = "0.2.0"
__all__ = [
    "BudgetError",
    "DifferentialPrivacy",
    "LabelClustering",
    "MedprivError",
    "Preprocessing",
    "adapt_model",
    "load_model",
    "masks_by_patient",
    "private_kmeans",
    "replace_batch_norm",
    "run_study",
]

# Imported on first use, because PyTorch takes seconds to load and the command's help needs none.
_HOMES = {
    "LabelClustering": "clustering.estimator",
    "DifferentialPrivacy": "dpsgd.lightning.callback",
    "Preprocessing": "preprocessing",
    "adapt_model": "api",
    "load_model": "api",
    "run_study": "api",
    "masks_by_patient": "volumes.manifest",
    "private_kmeans": "sampling.kmeans",
    "replace_batch_norm": "dpsgd.lightning.refusals",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'medpriv' has no attribute '{name}'")
    return getattr(import_module(f"medpriv.{_HOMES[name]}"), name)
