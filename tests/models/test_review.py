"""A model refuses scans of another kind, names what is amiss, and ranks its masks."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load
from scipy import ndimage

from medpriv.models.drawing import Drawing
from medpriv.models.known import KNOWN_FILE, Known
from medpriv.models.loading import load_model
from medpriv.models.model import AveragedModel
from medpriv.models.review import review
from medpriv.support.errors import MedprivError
from medpriv.volumes.preparing import normalise
from tests.helpers import ROOT
from tests.models.cascades import PROBE, cascade

SPACING, SHAPE = (4.0, 4.0, 8.0), (56, 56, 16)
STORED = ROOT / "tests/fixtures/known" / KNOWN_FILE
STATEMENT = {"private": False, "epsilon": None, "delta": None}


def ball(centre, radii):
    """Return each voxel's distance from the centre, in radii."""
    return np.linalg.norm((np.moveaxis(np.indices(SHAPE), 0, -1) - centre) / radii, axis=-1)


def head(seed, *, skull=True):
    """Raw values. The middle is dark in one sequence and bright in the other."""
    rng = np.random.default_rng(seed)
    depth = ball((27.5, 27.5, 7.5), np.array([19, 23, 8]) * rng.uniform(0.93, 1.05))
    edges = np.digitize(depth, [0.4, 0.8, 0.88, 1])
    greys = np.array([[0.5, 1, 0.3 * skull, 1.4 * skull, 0], [1.7, 1, 0.3 * skull, 0.7 * skull, 0]])
    return np.abs(greys[:, edges] + rng.normal(0, 0.02, (2, *SHAPE)))


def prepared(values):
    return torch.tensor(np.float32([normalise(channel) for channel in values]))


def drawn(centre=(20, 30, 8), softness=0.03):
    return Drawing(torch.tensor((1 - ball(centre, (6, 6, 3))) / softness).sigmoid()[None].float())


def judged(values, known, drawing=None, spacing=SPACING):
    return review(prepared(values), spacing, drawing or drawn(), known, ["t1", "t2"])


def learned(draw):
    images = [prepared(head(seed)) for seed in range(8)]
    return Known.of((image, SPACING, draw(image, SPACING)) for image in images)


def noise():
    return np.random.default_rng(0).rayleigh(size=(2, *SHAPE))


@pytest.fixture(scope="module")
def known():
    return learned(lambda *_: drawn())


@pytest.fixture(scope="module")
def model():
    model = cascade(is_corrected=False)
    model.known = learned(model.draw)
    return model


def test_an_ordinary_scan_passes_without_a_word(known):
    for seed in range(10, 15):
        verdict = judged(head(seed), known)
        assert (verdict.signs, verdict.refusal) == ((), None)


def test_other_scanners_resolutions_stripping_and_slabs_are_not_refused(known):
    values = head(10)
    finer = ndimage.zoom(values, (1, 2, 2, 1), order=1)
    assert not judged(finer, known, spacing=(2, 2, 8)).refusal
    for other in (900 * values**0.75, head(10, skull=False), values[..., 7:10], values[..., 8:9]):
        assert not judged(other, known).refusal


def test_another_kind_of_scan_is_refused(known):
    lungs = (ball((16, 24, 8), (9, 16, 99)) < 1) | (ball((42, 30, 8), (6, 12, 99)) < 1)
    chest = np.stack([1.0 - lungs] * 2)
    for other in (noise(), chest, head(10)[:, 22:34, 30:42], np.zeros((2, *SHAPE))):
        verdict = judged(other, known)
        assert verdict.refusal and verdict.score == 1
        assert not judged(other, None).refusal


def test_each_fault_has_a_sign_of_its_own_and_raises_the_score(known):
    values, clean = head(10), judged(head(10), known)
    ghosts = sum(np.roll(values, shift, 1) for shift in range(-6, 7, 2))
    verdicts = [
        judged(values[::-1], known),
        judged(ghosts, known),
        judged(values[:, :, :30], known),
        judged(values, known, drawn(centre=(20, 30, 15))),
        judged(values, known, drawn(softness=0.4)),
        judged(values, known, Drawing(torch.zeros(1, *SHAPE))),
    ]
    for verdict in verdicts:
        others = {sign for own in verdicts if own is not verdict for sign in own.signs}
        assert {*verdict.signs} - others and verdict.score > clean.score and not verdict.refusal


def test_what_is_usual_in_public_scans_is_no_sign():
    for usual in (drawn(centre=(20, 30, 15)), Drawing(torch.zeros(1, *SHAPE))):
        assert not judged(head(10), learned(lambda *_, usual=usual: usual), usual).signs


def test_the_score_weighs_unsure_voxels_a_faint_peak_and_rivals():
    chances, scores = torch.zeros(2, 1, 10, 10, 10)
    chances[0, 5, 5, 2:8] = torch.tensor([0.2, 0.7, 1, 1, 1, 0.05])
    scores[0, 5, 5, 3:7], scores[0, 1, 1, 1:5] = 10, 5
    verdict = review(torch.zeros(1, 10, 10, 10), SPACING, Drawing(chances, scores), None, "a")
    assert verdict.score == pytest.approx((2 / 5 + 0.5 * 2.5 / 10 + 0.25 * (1 - 8 / 12)) / 1.75)


def test_unfamiliar_tokens_refuse_a_scan_whose_layout_is_ordinary():
    generator = torch.Generator().manual_seed(0)
    familiar, foreign = torch.randn(2, 1, 50, 64, generator=generator)

    def seeing(tokens):
        jitter = 0.3 * torch.randn(tokens.shape, generator=generator)
        return replace(drawn(), tokens=(tokens + jitter).half())

    known = learned(lambda *_: seeing(familiar))
    assert not judged(head(10), known, seeing(familiar)).refusal
    assert judged(head(10), known, seeing(foreign)).refusal


def test_knowing_changes_nothing_that_is_drawn_and_survives_saving(model, tmp_path):
    image, plain = prepared(head(10)), cascade(is_corrected=False)
    AveragedModel([plain, model], [1, 1], "ab").save(tmp_path, STATEMENT)
    for own in (model, load_model(tmp_path / "b"), load_model(tmp_path)):
        found, verdict = own.examine(image, SPACING)
        assert found.equal(plain.probabilities(image, SPACING))
        assert verdict == model.examine(image, SPACING)[1]
        assert own.examine(prepared(noise()), SPACING)[0] is None
    assert model.digest() == plain.digest() and load_model(tmp_path / "a").known is None


def test_label_refuses_unless_told_otherwise(model):
    scan = nib.Nifti1Image(np.float32(np.moveaxis(noise(), 0, 3)), np.diag([*SPACING, 1]))
    with pytest.raises(MedprivError, match="anyway=True"):
        model.label(scan)
    with pytest.warns(UserWarning):
        mask = model.label(scan, anyway=True)
    assert np.array_equal(mask.dataobj, cascade(is_corrected=False).label(scan).dataobj)


def test_a_missing_damaged_or_foreign_file_is_named(model, tmp_path):
    model.save(tmp_path, STATEMENT)
    path = tmp_path / KNOWN_FILE
    shorter = replace(model.known, doubts=model.known.doubts[1:]).to_bytes()
    for content in (path.read_bytes()[:-9], shorter, STORED.read_bytes(), None):
        path.write_bytes(content) if content else path.unlink()
        with pytest.raises(MedprivError, match=KNOWN_FILE):
            load_model(tmp_path)


def test_the_stored_format_opens_and_earlier_models_refuse_nothing():
    assert load(STORED.read_bytes())["format"] == 1
    known = Known.from_bytes(STORED.read_bytes(), 2)
    assert judged(noise(), known).refusal and not judged(head(10), known).refusal
    assert load_model(PROBE).examine(prepared(noise()), SPACING)[0] is not None
