"""What a callback user may share: the weights alone, the statement and the report."""

import multiprocessing
import secrets
import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from safetensors.torch import load_file, save

from medpriv.dpsgd.gradients import plain
from medpriv.privacy.provenance import mark_of
from medpriv.privacy.register import Register
from medpriv.privacy.statement import Statement
from medpriv.report.record import Record
from medpriv.support.errors import MedprivError
from medpriv.support.files import rename_durably, write_atomically, write_json

_CHANGED = (
    "The module's weights have changed since its private fit, in a way that the guarantee may not "
    "cover. The release holds the weights as that fit left them, not these."
)
_OUT_OF_SIGHT = (
    "The fit ran in another process, so the release holds the weights as it left them. It does not "
    "hold any that the module has been given since, such as a checkpoint's."
)


class FinalWeights:
    """The module's state as a private fit left it. Later training must not reach a release."""

    def __init__(
        self, note: dict[str, Any] | None = None, module: torch.nn.Module | None = None
    ) -> None:
        self._note, self._module = note, module
        self._kept: dict[str, Any] | None = None

    def keep(self, trainer: Trainer) -> None:
        if self._module is None or self._note is None or self._kept is not None:
            return
        self._kept = _clean_state(self._module.state_dict())
        # Under ddp_spawn and ddp_fork, the user's own process has met neither module nor fit.
        launched = multiprocessing.parent_process() and trainer.strategy.launcher
        if launched and trainer.is_global_zero:
            tensors = {name: value for name, value in self._kept.items() if value is not None}
            write_atomically(_handed_over(self._note), save(tensors), mode=0o600)

    def forget_if_unfinished(self) -> None:
        """After a fault, nobody knows what the module holds."""
        if self._kept is None:
            self._module = None

    def read(self, note: dict[str, Any], register: Register) -> dict[str, Any]:
        """Return the weights of the fit that ``note`` describes."""
        if self._module is None or self._note != note:
            if not _handed_over(note).exists():
                raise MedprivError("The fit did not finish. Resume it from its checkpoint first.")
            warnings.warn(_OUT_OF_SIGHT, stacklevel=3)
            return load_file(_handed_over(note))
        held = _clean_state(self._module.state_dict())
        if self._kept is None or state_mark(held) == state_mark(self._kept):
            return held
        if _was_saved(held, note, register):
            return held
        warnings.warn(_CHANGED, stacklevel=3)
        return self._kept


def checkpoint_weights(path: Path, note: dict[str, Any], register: Register) -> dict[str, Any]:
    if not path.is_file():
        raise MedprivError(f"There is no checkpoint at {path}. Did ModelCheckpoint save one?")
    try:
        state = _clean_state(torch.load(path, "cpu", weights_only=True)["state_dict"])
    except Exception as error:
        raise MedprivError(
            f"{path} is no Lightning checkpoint, or holds objects that torch.load does not accept "
            "by default. Load its state_dict into the module, and leave out checkpoint=."
        ) from error
    if not _was_saved(state, note, register):
        raise MedprivError(
            f"{path} holds weights that this private run did not save, so its statement does not "
            "cover them."
        )
    return state


def _was_saved(state: Mapping[str, Any], note: dict[str, Any], register: Register) -> bool:
    """Tell whether this run saved these very weights, or an earlier one whose cost it includes."""
    runs = {note["run"], *note["made"]["includes"]}
    makers = register.recognise([state_mark(state)])
    return any(made.private and made.study in runs for made in makers)


def _handed_over(note: dict[str, Any]) -> Path:
    return Path(note["ledgers"][-1]).with_name(f"{note['run']}.safetensors")


def state_mark(state: Mapping[str, Any]) -> bytes:
    tensors = _clean_state(state).items()
    return mark_of(save({n: t for n, t in tensors if t is not None}))


def _clean_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A MetaTensor loses its paths and headers, and what is no tensor becomes ``None``."""
    return {
        name: plain(value).detach().to_dense().to("cpu", copy=True).contiguous()
        if isinstance(value, torch.Tensor)
        else None
        for name, value in state.items()
    }


def write_release(
    folder: Path,
    weights: dict[str, Any],
    statement: Statement,
    name: str,
    purpose: str,
    save_model: Callable[[Path, dict[str, Any]], None] | None = None,
) -> None:
    """The folder appears whole or not at all."""
    from medpriv.report.page import render_report

    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MedprivError(f"{folder} is not empty. A release needs a folder of its own.")
    tensors = {name: value for name, value in weights.items() if value is not None}
    if others := ", ".join(sorted(weights.keys() - tensors.keys())):
        warnings.warn(f"Only tensors are released, so this is left out: {others}.", stacklevel=3)
    draft = folder.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        write_atomically(
            draft / "weights.safetensors", save(tensors, statement.provenance.metadata())
        )
        write_json(draft / "privacy.json", statement.to_json())
        if save_model:
            save_model(draft / "model", statement.to_json())
        record = Record.of(draft, name, purpose, {})
        write_atomically(draft / "report.html", render_report(statement, {}, {}, (), record))
        if folder.exists():
            folder.rmdir()
        rename_durably(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
