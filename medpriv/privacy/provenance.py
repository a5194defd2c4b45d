"""Knowing weights and labels that medpriv made by their content, wherever they are found."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import Field

from medpriv.support.errors import MedprivError
from medpriv.support.files import RESTORE, parse_json
from medpriv.support.spec import Positive, Spec, digest

MARK_BYTES = 8
ADAPTED = "NOT PRIVATE: medpriv adapt made it from a hospital's own patients, without noise."
#: The attribute in which each layer of a loaded adapted model keeps its ``Provenance``, as JSON.
ADAPTED_BY = "_medpriv_adapted_by"
# Stored in the place of a study's name, so it must never change.
_ADAPTING = "adapted-"
_MOST_VALUES, _FEWEST_ROUNDED_VALUES = 2**14, 8


class Provenance(Spec):
    """The study that made some weights or labels, and what its patients had spent by then."""

    private: bool
    epsilon: Positive | None = None
    delta: float | None = Field(None, ge=0)
    #: Empty if it had no patients, or is not known.
    study: str = ""
    #: The studies that it started from, whose cost is included.
    includes: tuple[str, ...] = ()

    @classmethod
    def of_adapting(cls) -> Self:
        return cls(private=False, study=_ADAPTING + secrets.token_hex(12))

    @property
    def is_adapted(self) -> bool:
        return self.study.startswith(_ADAPTING)

    @classmethod
    def stated_in(cls, content: Mapping[str, Any], source: object) -> Self:
        """Read ``privacy.json``, or what a model repeats of it."""
        known = {key: content[key] for key in cls.model_fields if key in content}
        stated = cls.checked(known, str(source))
        if stated.private and not (stated.epsilon and stated.delta):
            raise MedprivError(f"{source}: it is marked private, but states no epsilon and delta.")
        return stated

    @classmethod
    def in_metadata(cls, metadata: Mapping[str, str] | None, source: object) -> list[Self]:
        if not (stated := (metadata or {}).get("medpriv.privacy")):
            return []
        try:
            content = dict(parse_json(stated))
        except (ValueError, TypeError) as error:
            raise MedprivError(f"{source}: its note on privacy is damaged. {RESTORE}") from error
        return [cls.stated_in(content, source)]

    def origin(self, of: str, name: str, sha256: str) -> "Origin":
        cost = (self.epsilon, self.delta) if self.private else (None, None)
        return Origin(of, name, sha256, *cost, (self.study, *self.includes) if self.study else None)

    def metadata(self) -> dict[str, str]:
        """Return what a safetensors file carries, for machines that have no record of it."""
        return {"medpriv.privacy": self.model_dump_json()}


def distinct(found: Iterable[Provenance]) -> list[Provenance]:
    """Keep the costliest account of each study, unless another study includes it."""
    by_cost = sorted(found, key=lambda each: (not each.private, each.epsilon or 0))
    included = {study for each in by_cost for study in each.includes}
    kept = {each.study: each for each in by_cost if not (each.private and each.study in included)}
    return list(kept.values())


def refuse_adapted(source: object, made_by: Iterable[Provenance]) -> None:
    """Its patients are on no record, so that they stay free. So no run may use it at all."""
    if any(each.is_adapted for each in made_by):
        raise MedprivError(
            f"{source}: this is {ADAPTED} No study may use it, or masks that it drew. Use the "
            "released model that it was adapted from."
        )


def mark_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:MARK_BYTES]


def weight_marks(tensors: Iterable[Any]) -> set[bytes]:
    """Mark each tensor, so that one layer is enough, under any name and in any file format.

    Its copies in half precision are marked too.
    """
    import torch  # Reading a ledger needs none.

    marks = set()
    for tensor in tensors:
        has_values = torch.is_tensor(tensor) and not (
            torch.nn.parameter.is_lazy(tensor) or tensor.is_meta
        )
        if has_values and tensor.is_floating_point():
            plain = tensor.detach().as_subclass(torch.Tensor).to_dense()
            values = plain.flatten()[:_MOST_VALUES].float().cpu()
            # With too few different values, it may well be another network's by chance.
            fewest = 2, _FEWEST_ROUNDED_VALUES, _FEWEST_ROUNDED_VALUES
            for copy, least in zip((values, values.half(), values.bfloat16()), fewest, strict=True):
                if len(np.unique(own := copy.float().numpy())) >= least:
                    marks.add(mark_of(own.tobytes()))
    return marks


@dataclass(frozen=True)
class Origin:
    """Weights or masks from which the model or the teachers started."""

    of: str
    name: str
    sha256: str
    #: What they have cost, if they are an earlier private release.
    epsilon: float | None = None
    delta: float | None = None
    #: The studies behind them, the one that made them first.
    studies: tuple[str, ...] | None = None

    def limit(self) -> str:
        start = f"The {self.of} started from {self.name} (SHA-256 {self.sha256})."
        if self.epsilon is None:
            return f"{start} That was taken to be public, and the people in it are not covered."
        return (
            f"{start} That earlier release's epsilon {self.epsilon:g} and delta {self.delta:g} are "
            "included. Its own statement's limits, and whom it trusted, apply here too. Anyone "
            "whom it took to be public is not protected."
        )


class Inherited(Spec):
    """What the earlier releases that a run starts from have cost, and a hash of their weights."""

    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    epsilon: Positive
    delta: Positive = Field(lt=1)
    #: The studies that made them, if all are known. Their patients have paid already.
    studies: tuple[str, ...] = ()

    @classmethod
    def of(cls, origins: Iterable[Origin]) -> Self | None:
        costly = {(o.studies or [o.sha256])[0]: o for o in origins if o.epsilon}
        if not costly:
            return None
        return cls(
            sha256=digest(sorted({origin.sha256 for origin in costly.values()})),
            epsilon=sum(origin.epsilon or 0 for origin in costly.values()),
            delta=sum(origin.delta or 0 for origin in costly.values()),
            studies=sorted(costly) if all(o.studies for o in costly.values()) else (),
        )

    @property
    def run(self) -> str:
        """Its name in a ledger, which no request's own run can have."""
        return f"start {self.digest()}"
