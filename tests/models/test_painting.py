import numpy as np
import pytest
import torch

from medpriv.models.painting import Painter
from medpriv.volumes.preparing import BACKGROUND
from medpriv.volumes.scans import Task
from medpriv.volumes.store import StoredScan

TASK = Task(channels=("t1", "flair"), classes=("oedema", "core"))


@pytest.mark.parametrize("axes", [2, 3])
def test_lesions_have_the_hinted_brightness_and_stay_inside_the_skull(axes):
    radius = torch.tensor(np.linalg.norm(np.indices((32,) * axes) - 15.5, axis=0)) * 5
    image = torch.where(radius < 70, 0.0, BACKGROUND).expand(16, 2, *radius.shape)
    painter = Painter.for_task(TASK, {"flair": (2, 2)}, (20, 30), (5,) * axes)
    batch = painter({"image": image, "label": image[:, :1] * 0}, np.random.default_rng(0))
    label = batch["label"][:, 0]
    assert label.unique().tolist() == [0, 1, 2]
    assert not label[:, radius > 62].any()
    assert batch["image"][:, 1][label > 0].mean() == pytest.approx(2, abs=0.3)
    assert torch.equal(batch["image"][:, 1][label == 0], image[:, 1][label == 0])


def test_labels_teach_the_brightness_despite_a_wrong_one(tmp_path):
    mask = torch.zeros(4, 4, 4, dtype=torch.uint8)
    mask[:2] = 1
    levels = [(-1.0, 2.0), (-1.0, 2.0), (5.0, -2.0)]
    scans = [
        StoredScan.create(tmp_path, torch.tensor(v).view(2, 1, 1, 1) * mask, mask) for v in levels
    ]
    painter = Painter.for_task(TASK, {}, (8, 38), (5, 5))
    taught = painter.taught_by(scans).contrast
    np.testing.assert_allclose(taught[0].mean(1), [-1.2, 2.4], rtol=1e-5)
    np.testing.assert_array_equal(taught[1], painter.contrast[1])
