"""Each party's secret keys, and the roster of public ones. Reading them needs no PyTorch."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import yaml
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from medpriv.support.errors import MedprivError
from medpriv.support.files import read_json, write_atomically, write_json
from medpriv.support.names import identity
from medpriv.support.spec import digest
from medpriv.support.yaml_files import read_yaml

FORMAT = 1
#: The roster's name for the one party that is no site.
COORDINATOR = "coordinator"
_PUBLIC = re.compile(r"medpriv1-([0-9a-f]{64})-([0-9a-f]{64})")


@dataclass(frozen=True)
class Keys:
    """A party's secrets: one key signs messages, and the other agrees on masks."""

    signing: Ed25519PrivateKey = field(default_factory=Ed25519PrivateKey.generate)
    agreeing: X25519PrivateKey = field(default_factory=X25519PrivateKey.generate)

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            raise MedprivError(f"{path}: there are no keys here. Make them with medpriv keys.")
        content = read_json(path, version=FORMAT)
        try:
            return cls(
                Ed25519PrivateKey.from_private_bytes(bytes.fromhex(content["signing"])),
                X25519PrivateKey.from_private_bytes(bytes.fromhex(content["agreeing"])),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise MedprivError(f"{path}: the keys are damaged. Restore them.") from error

    def save(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        secrets = {name: key.private_bytes_raw().hex() for name, key in vars(self).items()}
        write_json(path, {"format": FORMAT, **secrets}, mode=0o600)

    @classmethod
    def load_or_create(cls, path: Path) -> Self:
        if not path.exists():
            cls().save(path)
        return cls.load(path)

    @property
    def public(self) -> str:
        halves = (key.public_key().public_bytes_raw().hex() for key in vars(self).values())
        return "-".join(["medpriv1", *halves])


@dataclass(frozen=True)
class Roster:
    """The public keys of a coordinator and its sites, by name."""

    keys: Mapping[str, str]

    @classmethod
    def load(cls, path: Path) -> Self:
        content, keys, halves = read_yaml(path), dict[str, str](), set[str]()
        if not isinstance(content, dict):
            raise MedprivError(f"{path}: a roster holds each party's line from medpriv keys.")
        for written, key in content.items():
            name = identity(str(written))
            if not isinstance(key, str) or not _PUBLIC.fullmatch(key):
                raise MedprivError(f"{path}: the line of {name} is damaged. Copy it again.")
            # One party under two names would count as two honest sites.
            if name in keys or halves & {*key.split("-")}:
                raise MedprivError(f"{path}: the name or the key of {name} is listed twice.")
            keys[name] = key
            halves.update(key.split("-")[1:])
        if COORDINATOR not in keys:
            raise MedprivError(f"{path}: the coordinator's line is missing.")
        return cls(keys)

    def text(self) -> str:
        return yaml.safe_dump(dict(self.keys), allow_unicode=True, width=10**6)

    def save(self, path: Path) -> None:
        write_atomically(path, self.text())

    @property
    def sites(self) -> list[str]:
        return sorted(self.keys.keys() - {COORDINATOR})

    def digest(self, names: Collection[str] | None = None) -> str:
        """Identify the keys of these parties, or of all."""
        return digest([[name, self.keys[name]] for name in sorted(names or self.keys)])

    def holds(self, sites: Collection[str], sha256: str) -> bool:
        """Tell whether these sites are listed, with the keys that have this digest."""
        return {*sites} <= {*self.sites} and self.digest(sites) == sha256

    def require_sites(self, names: Collection[str]) -> None:
        if strangers := {*names} - {*self.sites}:
            raise MedprivError(f"the roster has no site named {min(strangers)[:80]!r}")

    def verifying_key(self, name: str) -> Ed25519PublicKey:
        return Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.keys[name].split("-")[1]))

    def agreeing_key(self, name: str) -> X25519PublicKey:
        return X25519PublicKey.from_public_bytes(bytes.fromhex(self.keys[name].split("-")[2]))


@dataclass(frozen=True)
class Party:
    """A coordinator or a site, with its own keys and the roster that its own config pins."""

    name: str
    keys: Keys
    roster: Roster

    @classmethod
    def load(cls, name: str, keys: Path, roster: Path) -> Self:
        party = cls(name, Keys.load(keys), Roster.load(roster))
        if party.roster.keys.get(name) != party.keys.public:
            raise MedprivError(
                f"{roster}: the line of {name} is missing, or is not that of the keys in {keys}. "
                "medpriv keys prints the right one."
            )
        return party

    def secrets_with(self, sites: Collection[str]) -> dict[str, bytes]:
        others = {name: self.roster.agreeing_key(name) for name in sites if name != self.name}
        try:
            return {name: self.keys.agreeing.exchange(key) for name, key in others.items()}
        except ValueError as error:  # Such a key would give a secret that everyone knows.
            raise MedprivError("the roster holds a key that medpriv keys did not make") from error
