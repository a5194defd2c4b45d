"""Names of patients and sites: when two spellings are one name, and a site's name as a file's."""

import hashlib
import re
import unicodedata
from urllib.parse import quote

_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE = re.compile(r'^\.|[%/\\:*?"<>|\x00-\x1f]')


def identity(cell: str) -> str:
    """Neither an accent's encoding, an invisible character nor a kind of space makes two of one."""
    visible = (c for c in cell if c.isspace() or unicodedata.category(c) not in ("Cc", "Cf"))
    return unicodedata.normalize("NFC", " ".join("".join(visible).split()))


def printable(text: str) -> str:
    """Spell out the characters with which a file's name could steer a terminal or hide text."""
    return _STEERING.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def case_file_name(name: str) -> str:
    """Escape only what a file system could refuse or misread. Two names never share a result."""
    return _UNSAFE.sub(lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), name)


_NAME_BYTES = 255  # The most that common file systems allow.
_SHORTENED = 60


def file_name(site: str, longest_suffix: str = ".ledger-journal") -> str:
    """Make a site's name safe as one part of a path. Letter case is not a new site."""
    folded = site.casefold()
    name = _escaped(folded)
    if len(name) + len(longest_suffix) <= _NAME_BYTES:
        return name
    start = folded[:_SHORTENED]
    while len(_escaped(start)) > _SHORTENED:
        start = start[:-1]
    # Escaping never gives a percent sign without two digits, so no whole name looks like this.
    return f"{_escaped(start)}%-{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def _escaped(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")
