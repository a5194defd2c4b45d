"""Clustering the sites' noisy codes. Their noise is already paid for, so this costs no privacy."""

import numpy as np
import torch

from medpriv.clustering.estimator import LabelClustering
from medpriv.rounds.halves import NoisySum

_TELLING_NUMBERS = 96


def means_by_style(answer: NoisySum, styles: int) -> tuple[LabelClustering, list[NoisySum]]:
    """Cluster the sites by their own noisy sums, and average each style's apart."""
    codes = torch.stack([own.mean for own in answer.by_site.values()], 1)
    noises = [own.noise_on_mean for own in answer.by_site.values()]
    # Most of a long code is noise alone, which would drown the differences between sites.
    trust = torch.tensor(noises) ** -2
    strength = torch.einsum("s,nsd->nd", trust, codes).abs()
    telling = strength.topk(min(_TELLING_NUMBERS, codes.shape[2])).indices
    reports = codes.gather(2, telling[:, None].expand(-1, codes.shape[1], -1))
    model = LabelClustering(min(styles, len(noises))).fit(reports, known_noise=noises)
    weights = (model.assign(reports).mean(0) + 1e-6) / model.noise_[:, None] ** 2
    model.client_names = list(answer.by_site)
    rows = torch.from_numpy(np.float32(weights / weights.sum(0))).T
    return model, [
        NoisySum(row @ codes, float((row * torch.tensor(noises)).norm()), 1) for row in rows
    ]
