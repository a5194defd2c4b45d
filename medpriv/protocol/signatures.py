"""A signed message: a version line, one line of JSON with the signature, and the message itself.

A signature covers the message, its signer and the whole roster. A request's also covers its date
and the sites that it asks, and an answer names its request. So neither can be replayed in another
place.
"""

import hashlib
import time
from collections.abc import Collection

from cryptography.exceptions import InvalidSignature
from pydantic import ValidationError

from medpriv.protocol.roster import COORDINATOR, Party
from medpriv.protocol.wire import SIGNED
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Spec

#: Room for the lines that signing adds.
SEAL_BYTES = 2**13
UNSIGNED_WARNING = (
    "Warning: this config names no roster, so messages are not signed, and whoever carries them "
    "could forge one. See medpriv keys --help."
)
_DAY = 24 * 3600


class _Seal(Spec):
    """What is signed, and the signature."""

    signer: str
    roster: str
    message: str
    #: For a request: when it was signed, in seconds since 1970.
    issued: int = 0
    #: For a request: the positions, among the roster's sites, of those that are asked.
    asked: tuple[int, ...] = ()
    #: The first releases put the hash of the request here.
    answers: str = ""
    signature: str = ""

    def signed_bytes(self) -> bytes:
        return SIGNED + self.model_dump_json(exclude={"signature"}).encode()


def sign_request(party: Party, request: bytes, sites: Collection[str]) -> bytes:
    asked = [number for number, name in enumerate(party.roster.sites) if name in sites]
    return _sign(party, request, issued=int(time.time()), asked=asked)


def sign_answer(party: Party, answer: bytes) -> bytes:
    """The same answer always gives the same bytes."""
    return _sign(party, answer)


def open_request(party: Party, content: bytes, max_age_days: float) -> bytes:
    seal, request = _open(party, content)
    if seal.signer != COORDINATOR:
        raise MedprivError(f"it is signed by {seal.signer}, and only the coordinator may ask")
    if not -_DAY <= int(time.time()) - seal.issued <= max_age_days * _DAY:
        raise MedprivError(
            "it may be replayed: it is older than policy.max_age_days, or from the future. Have "
            "the coordinator write it again, which costs nothing"
        )
    if party.name not in (name for n, name in enumerate(party.roster.sites) if n in seal.asked):
        raise MedprivError("it is replayed or misdirected: it asks other sites, and not this one")
    return request


def open_answer(party: Party, content: bytes) -> tuple[str, bytes]:
    """Return the site that signed an answer, and the answer."""
    seal, answer = _open(party, content)
    return seal.signer, answer


def _sign(party: Party, content: bytes, **binding: object) -> bytes:
    whose = {"signer": party.name, "roster": party.roster.digest(), "message": _hash(content)}
    seal = _Seal.model_validate(whose | binding)
    signature = party.keys.signing.sign(seal.signed_bytes()).hex()
    line = seal.model_copy(update={"signature": signature}).model_dump_json().encode()
    return b"".join([SIGNED, line, b"\n", content])


def _open(party: Party, content: bytes) -> tuple[_Seal, bytes]:
    if not content.startswith(SIGNED):
        raise MedprivError("it is unsigned, and with a roster only signed messages are accepted")
    line, _, message = content.removeprefix(SIGNED).partition(b"\n")
    try:
        seal = _Seal.model_validate_json(line[:SEAL_BYTES])
    except ValidationError:
        raise MedprivError("it is altered: its signature cannot be read") from None
    if seal.signer not in party.roster.keys:
        raise MedprivError(f"it is forged, or {seal.signer[:80]!r} is missing from the roster")
    try:
        key = party.roster.verifying_key(seal.signer)
        key.verify(bytes.fromhex(seal.signature), seal.signed_bytes())
    except (InvalidSignature, ValueError):
        raise MedprivError(f"it is forged: the roster's {seal.signer} did not sign it") from None
    if seal.message != _hash(message):
        raise MedprivError(f"it was altered after {seal.signer} signed it. Copy it again")
    if seal.roster != party.roster.digest():
        raise MedprivError(
            f"{seal.signer} signed it under another roster. It is replayed from another "
            "consortium, or your rosters differ: compare them with medpriv keys"
        )
    return seal, message


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
