"""Errors that a user can act on."""

from medpriv.support.names import printable


class MedprivError(ValueError):
    """Bad input, or a setup that cannot be made private. The message names the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class BudgetError(MedprivError):
    """A run or a noisy sum was refused because it would pass the privacy budget."""


class WithdrawnError(MedprivError):
    """A patient withdrew while a run was at work. It can go on without them."""
