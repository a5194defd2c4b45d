"""Shortening the start and the end of a process that is all ours. A library must not call this."""

import atexit
import gc
import os
import sys
import traceback
from importlib.abc import MetaPathFinder

#: MONAI loads these for parts that medpriv has no use for, and does without any that is missing.
_SPARED = frozenset({"transformers", "sklearn", "matplotlib"})
_IMPORTING = frozenset({__name__, "importlib", "importlib._bootstrap"})
_YOUNG_SWEEPS_FOR_A_FULL_ONE = 200  # Importing PyTorch, MONAI and Lightning takes about 130.


class _Sparing(MetaPathFinder):
    """Hides them from MONAI while it loads, which they make several times as slow."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name not in _SPARED:
            return
        stack = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        callers = [module for module in stack if module not in _IMPORTING]
        if "monai" in callers and callers[0].startswith("monai."):
            raise ModuleNotFoundError(f"medpriv hides {name} from MONAI", name=name)


def start_quickly() -> None:
    """Call this before PyTorch and MONAI are imported."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors then take large pages.
    sys.meta_path.insert(0, _Sparing())
    # The libraries make a million objects that live on. Each full sweep would visit them all.
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_SWEEPS_FOR_A_FULL_ONE)
    atexit.register(gc.freeze)
