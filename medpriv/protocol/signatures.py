"""A signed message: a version line, one line of JSON with the signature, and the message itself.

A signature covers the message, its signer, and the name and keys of each party that it is for. A
request's also covers its date, and an answer names its request. So neither can be replayed in
another place, and the roster's other lines are free to change.
"""

import hashlib
import math
import time
from collections.abc import Collection
from typing import Literal

from cryptography.exceptions import InvalidSignature
from pydantic import TypeAdapter, ValidationError

from medpriv.protocol.roster import COORDINATOR, Party, Roster
from medpriv.protocol.wire import SIGNED
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Spec

#: Room for the lines that signing adds, with the largest roster.
SEAL_BYTES = 2**19
UNSIGNED_WARNING = (
    "Warning: this config names no roster, so messages are not signed, and whoever carries them "
    "could forge one. See medpriv keys --help."
)
_DAY = 24 * 3600


class Expired(MedprivError):
    """A request is soundly signed, but its date is not accepted."""


class Misdirected(MedprivError):
    """A request is soundly signed, but is for other sites."""


class _Seal(Spec):
    """What is signed, and the signature."""

    format: Literal[2]
    signer: str
    message: str
    #: For a request: when it was signed, in seconds since 1970.
    issued: int = 0
    #: The address of each party that it is for.
    to: tuple[str, ...]
    signature: str = ""

    def is_for(self, name: str, roster: Roster) -> bool:
        return _address(roster, name) in self.to


class _FirstSeal(Spec):
    """The first releases signed the whole roster."""

    signer: str
    roster: str
    message: str
    issued: int = 0
    #: For a request: the positions, among the roster's sites, of those that are asked.
    asked: tuple[int, ...] = ()
    answers: str = ""
    signature: str = ""

    def is_for(self, name: str, roster: Roster) -> bool:
        if self.roster != roster.digest():
            raise MedprivError(
                f"{self.signer} signed it under another roster. It is replayed from another "
                "consortium, or your rosters differ: compare them with medpriv keys"
            )
        asked = (site for at, site in enumerate(roster.sites) if at in self.asked)
        return name in (COORDINATOR, *asked)


_SEALS = TypeAdapter[_Seal | _FirstSeal](_Seal | _FirstSeal)


def sign_request(party: Party, request: bytes, sites: Collection[str]) -> bytes:
    return _sign(party, request, {*sites} & {*party.roster.sites}, int(time.time()))


def sign_answer(party: Party, answer: bytes) -> bytes:
    """The same answer always gives the same bytes."""
    return _sign(party, answer, [COORDINATOR])


def issued(party: Party, content: bytes) -> float:
    """Return when a request was signed, in seconds since 1970."""
    return _open_request(party, content)[0].issued


def open_request(party: Party, content: bytes, max_age_days: float) -> bytes:
    """With ``math.inf``, any date is accepted."""
    seal, request = _open_request(party, content)
    if not seal.is_for(party.name, party.roster):
        raise Misdirected(
            "it is replayed or misdirected: it asks other sites, or the coordinator's roster has "
            "other keys for this one"
        )
    age = int(time.time()) - seal.issued
    if not (math.isinf(max_age_days) or -_DAY <= age <= max_age_days * _DAY):
        raise Expired(
            "it may be replayed: it is older than policy.max_age_days, or from the future. Have "
            "the coordinator write it again, which costs nothing"
        )
    return request


def open_answer(party: Party, content: bytes) -> tuple[str, bytes]:
    """Return the site that signed an answer, and the answer."""
    seal, answer = _open(party, content)
    if not seal.is_for(COORDINATOR, party.roster):
        raise MedprivError(
            f"{seal.signer} signed it for another coordinator. It is replayed from another "
            "consortium, or your rosters differ: compare them with medpriv keys"
        )
    return seal.signer, answer


def _address(roster: Roster, name: str) -> str:
    return roster.digest([name])[:32]


def _signed_bytes(seal: _Seal | _FirstSeal) -> bytes:
    return SIGNED + seal.model_dump_json(exclude={"signature"}).encode()


def _sign(party: Party, content: bytes, names: Collection[str], issued: int = 0) -> bytes:
    to = tuple(sorted(_address(party.roster, name) for name in names))
    seal = _Seal(format=2, signer=party.name, message=_hash(content), issued=issued, to=to)
    signature = party.keys.signing.sign(_signed_bytes(seal)).hex()
    line = seal.model_copy(update={"signature": signature}).model_dump_json().encode()
    return b"".join([SIGNED, line, b"\n", content])


def _open_request(party: Party, content: bytes) -> tuple[_Seal | _FirstSeal, bytes]:
    seal, request = _open(party, content)
    if seal.signer != COORDINATOR:
        raise MedprivError(f"it is signed by {seal.signer}, and only the coordinator may ask")
    return seal, request


def _open(party: Party, content: bytes) -> tuple[_Seal | _FirstSeal, bytes]:
    if not content.startswith(SIGNED):
        raise MedprivError("it is unsigned, and with a roster only signed messages are accepted")
    line, _, message = content.removeprefix(SIGNED).partition(b"\n")
    try:
        seal = _SEALS.validate_json(line[:SEAL_BYTES])
    except ValidationError:
        raise MedprivError("it is altered: its signature cannot be read") from None
    if seal.signer not in party.roster.keys:
        raise MedprivError(f"it is forged, or {seal.signer[:80]!r} is missing from the roster")
    try:
        key = party.roster.verifying_key(seal.signer)
        key.verify(bytes.fromhex(seal.signature), _signed_bytes(seal))
    except (InvalidSignature, ValueError):
        raise MedprivError(f"it is forged: the roster's {seal.signer} did not sign it") from None
    if seal.message != _hash(message):
        raise MedprivError(
            f"it was cut short or altered after {seal.signer} signed it. Copy it again"
        )
    return seal, message


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
