"""All that a method outside the package needs. examples/mean_volume is a whole one."""

from medpriv.coordinator.method import Product, RoundsCoordinator
from medpriv.rounds.halves import Drawn, NoisySum, SiteHalf
from medpriv.rounds.messages import Tensors
from medpriv.rounds.method import Method, MethodConfig, register_methods
from medpriv.rounds.plan import Request, Stage
from medpriv.support.spec import Spec

__all__ = [
    "Drawn",
    "Method",
    "MethodConfig",
    "NoisySum",
    "Product",
    "Request",
    "RoundsCoordinator",
    "SiteHalf",
    "Spec",
    "Stage",
    "Tensors",
    "register_methods",
]
