import torch
from torch.nn import functional

from medpriv.features.directions import towards_prior


def unit_rows(generator):
    return functional.normalize(torch.randn(2, 256, generator=generator), dim=1)


def test_pure_noise_leaves_the_prior():
    prior = unit_rows(generator := torch.Generator().manual_seed(0))
    noises = 0.05 * torch.randn(100, *prior.shape, generator=generator)
    agreement = torch.cat(
        [functional.cosine_similarity(towards_prior(noise, prior, 0.05), prior) for noise in noises]
    )
    assert agreement.median() > 0.999 and agreement.mean() > 0.97 and agreement.min() > 0.5


def test_without_noise_the_mean_is_kept():
    prior = unit_rows(generator := torch.Generator().manual_seed(0))
    means = 0.3 * prior + 0.5 * unit_rows(generator)
    assert torch.allclose(towards_prior(means, prior, 0.0), means, atol=1e-6)
