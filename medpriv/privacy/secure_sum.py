"""Sums of which each site adds a share of the noise, and only the total can be opened.

Noise. Of S sites, t may collude with the coordinator, and they know their own noise. So each site
adds 1 / (S - t) of the variance, and the honest ones together add all of it.

Lost sites. A plan's statement also says what is left with one more colluder, and with all. Later
rounds may go to fewer sites, chosen after seeing results. Each site then adds the least share with
which no round has less noise than planned in any of the three cases, so every figure still holds.

Masks. Each pair of sites derives one stream from a secret that only they know. One adds it and the
other subtracts it, modulo 2^64, so the streams cancel in the total. Any fewer honest answers keep a
stream that no colluder knows, and are uniform. A stream must mask one value only, or the
difference of two answers would show through.

Rounding. Masks need whole numbers, so values are counted in steps of 2^-32 of the clip radius.

1. Each contribution is rounded toward zero after it is clipped. That neither lengthens it nor
   changes a sign, so the sensitivity holds for V, the sum in whole steps.
2. Each honest site adds round(N), where N is Gaussian with a deviation s of at least 2^20 steps.
   By Poisson summation, the characteristic function of round(N) on [-pi, pi] is that of N + U, with
   U uniform on [-1/2, 1/2], up to terms of the order exp(-pi^2 s^2 / 2).
3. Multiplying these functions shows that h such terms add up, to within the same order, to
   round(G + U_1 + ... + U_(h-1)), where G is Gaussian with the whole variance h s^2.
4. V is whole, so the opened sum is round(V + G + U_1 + ... + U_(h-1)). That is computed from the
   Gaussian mechanism V + G and from noise that no patient affects, so it has the same guarantee.
   The neglected terms are below 10^(-10^12), and do not show in delta.

This argument is for real numbers, and N is drawn as a float64.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from medpriv.support.errors import MedprivError

STEPS_IN_RADIUS = 2**32
# With a deviation under 2^20 radii, and under 2^30 patients, a total stays far within 2^63 steps.
LEAST_NOISE, _MOST_NOISE = 2**20, 2**52


@dataclass(frozen=True)
class Share:
    """One site's part in one secure sum."""

    site: str
    #: This site adds 1 / honest of the variance: see ``honest_shares``.
    honest: float
    #: What this site has agreed with each other site in the sum.
    secrets: Mapping[str, bytes] = field(repr=False)
    #: Names the sites' keys, the request and the round. A site masks only one value under it.
    label: str

    def deviation(self, whole: float) -> float:
        """Return this site's noise in steps, given the whole sum's in radii."""
        own = whole * STEPS_IN_RADIUS / math.sqrt(self.honest)
        if not LEAST_NOISE <= own <= _MOST_NOISE / math.sqrt(len(self.secrets) + 1):
            raise MedprivError("epsilon is too large or too small for a secure sum")
        return own

    def masked(self, steps: torch.Tensor) -> torch.Tensor:
        total, zeros = steps.numpy().astype(np.uint64), bytes(8 * steps.numel())
        for other, secret in self.secrets.items():
            key = HKDF(SHA256(), 32, b"medpriv secure sum 1", self.label.encode()).derive(secret)
            # The key serves one stream only, so the nonce can be fixed.
            stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(zeros)
            combine = np.add if self.site < other else np.subtract
            combine(total, np.frombuffer(stream, "<u8").reshape(total.shape), out=total)
        return torch.from_numpy(total.view(np.int64))


def honest_shares(sites: int, colluders: int, remaining: int) -> float:
    """Return how many shares make the whole variance, when some of a plan's sites remain."""
    planned, left = sites - colluders, remaining - colluders
    # With one more colluder, left - 1 shares must still add (planned - 1) / planned of it.
    return planned * (left - 1) / (planned - 1) if left > 1 else 1.0


def open_sum(masked: Iterable[torch.Tensor], radius: float = 1.0) -> torch.Tensor:
    """Return the float64 total of every site's answer. With one missing, it is meaningless."""
    total = np.add.reduce([each.numpy().view(np.uint64) for each in masked])
    return torch.from_numpy(total.view(np.int64) * (radius / STEPS_IN_RADIUS))
