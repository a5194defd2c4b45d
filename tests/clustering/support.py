import numpy as np
from scipy import ndimage

RADII = np.hypot(*np.ogrid[-16:16, -16:16])


def numbers(seed, cases=12, clients=6, styles=2, size=3, noise=0.3):
    rng = np.random.default_rng(seed)
    labels = 3 * rng.normal(size=(cases, styles, size))
    meant = labels[:, np.arange(clients) % styles]
    return labels, meant + np.reshape(noise, (-1, 1)) * rng.normal(size=meant.shape)


def masks(seed, margins=(0, 3), errors=(0.6, 0.6, 0.9, 0.9, 0.7, 0.7), cases=8):
    """Discs, with smooth errors in their outlines. Client k follows style k modulo the styles."""
    rng = np.random.default_rng(seed)
    depth = rng.uniform(6, 9, (cases, 1, 1, 1)) - RADII + np.reshape(margins, (-1, 1, 1))
    wobble = ndimage.gaussian_filter(rng.normal(size=(cases, len(errors), 32, 32)), (0, 0, 2, 2))
    wobble *= np.reshape(errors, (-1, 1, 1)) / wobble.std()
    return depth > 0, depth[:, np.arange(len(errors)) % len(margins)] + wobble > 0


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())
