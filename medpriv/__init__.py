"""Train one MRI segmentation model across hospitals, with differential privacy per patient.

The names in ``__all__`` are the public Python interface. Subpackages are internal.
"""

from medpriv._errors import BudgetError, MedprivError

__version__ = "0.1.0"
__all__ = ["BudgetError", "MedprivError"]
