import zlib

import pytest
import torch

from medpriv import MedprivError
from medpriv.models.weights import tensor_bytes
from medpriv.volumes.compact import STEP
from medpriv.volumes.preparing import BACKGROUND
from tests.methods.pate.support import CODEC, ask


@pytest.fixture
def image():
    image = torch.full((2, 20, 24, 120), BACKGROUND)
    image[:, 5:15, 4:, 9:111].uniform_(-1, 3, generator=torch.Generator().manual_seed(0))
    return image


@pytest.mark.parametrize(
    ("patch", "slices"), [((8, 8), slice(1, None, 3)), ((8, 8, 8), slice(None))]
)
def test_a_site_gets_the_slices_that_its_teachers_need(image, patch, slices):
    request = ask([image], network={"patch": patch, "channels": (2, 2)})
    (arrived,) = request.images_in(setup := request.setup_of(CODEC, [image], {}))
    assert (arrived - image[..., slices]).abs().max() <= STEP / 2 + 1e-5
    assert len(tensor_bytes(setup)) < arrived.numel() / 2


@pytest.mark.parametrize(
    "change",
    [
        {"scan0.box": torch.tensor([[0, 0, 0], [10**6] * 3])},
        {"scan0.box": torch.tensor([[-1, 0, 0], [14, 22, 38]])},
        {"scan0.box": torch.tensor([[0, 0, 0], [1, 1, 1]])},
        {"scan0.bytes": torch.ones(9, dtype=torch.uint8)},
        {"scan0.bytes": torch.ones(9)},
        {"scan0.bytes": torch.tensor(list(zlib.compress(bytes(10**6))), dtype=torch.uint8)},
    ],
)
def test_a_scan_that_is_not_what_its_request_says_is_refused(image, change):
    request = ask([image])
    with pytest.raises(MedprivError, match="scan0"):
        list(request.images_in(request.setup_of(CODEC, [image], {}) | change))
