import tracemalloc

import numpy as np
import pytest

from medpriv import LabelClustering
from medpriv.clustering.outlines import measure_gaps, moved
from tests.clustering.support import RADII, dice, masks
from tests.fixtures.write_released import FIXTURES


def fit(reports, styles="auto", **options):
    return LabelClustering(styles, "bernoulli").fit(reports, **options)


def test_gaps_and_moves_are_in_voxels():
    discs = np.uint8([RADII < 11, RADII < 8, RADII < 8])
    gaps = measure_gaps(discs, 2, np.random.default_rng(0))
    assert np.sqrt(gaps.squares) == pytest.approx([3, 3, 0], abs=0.3)
    assert gaps.along[:, 0, :3].sum(1) == pytest.approx([3, 3, 0], abs=0.3)
    assert dice(moved(discs[1], np.array([[3.0, 3, 0, 0, 0, 0]])), discs[0]) > 0.96
    assert dice(moved(discs[1], np.array([[0.0, 0, 0, 2, 0, 0]])), np.roll(discs[1], 2, 0)) > 0.96


@pytest.mark.parametrize("margins", [(0,), (0, 3), (-2, 0, 2)])
@pytest.mark.parametrize("seed", range(3))
def test_a_sloppy_rater_is_error_and_not_a_style(margins, seed):
    errors = (0.5, 0.6, 0.9, 0.8, 0.7, 0.5, 2.5)
    model = fit(masks(seed, margins, errors, cases=12)[1])
    styles = model.preferences_.argmax(1)
    assert model.distinct_styles_ == len(margins) == len(set(styles))
    assert np.array_equal(styles[:6], styles[np.arange(6) % len(margins)])
    assert model.outline_error_[:6] == pytest.approx(errors[:6], rel=0.35)
    assert model.outline_error_[6] > 1.5 * model.outline_error_[:6].max()


def test_a_shape_that_raters_share_is_a_style_though_it_differs_in_every_case():
    depths = 9 - RADII + 2.5 * np.sin(3 * np.arctan2(*np.ogrid[-16:16, -16:16]))
    reports = masks(0, (0,), [0.5] * 4, cases=12)[1]
    for case in range(12):
        reports[case, 2:] = np.rot90(depths > 0, case)
    styles = fit(reports).preferences_.argmax(1)
    assert styles[0] == styles[1] != styles[2] == styles[3]


def test_blunders_are_named_and_change_no_mask():
    truth, reports = masks(1)
    truth, reports = (np.pad(m, ((0, 0), (0, 0), (0, 24), (0, 0))) for m in (truth, reports))
    reports[0, 1], reports[1, 0] = reports[0, 1, ::-1], np.roll(reports[1, 0], 8, 0)
    reports[2, 3] = 0
    model = fit(reports)
    reviews, order = list(model.review(reports)), model.preferences_[:2].argmax(1)
    assert [list(case.blunders) for case in reviews] == [[1], [0], [3], *[[]] * 5]
    for case, styles in zip(reviews, truth, strict=True):
        assert min(map(dice, case.labels[order] > 0.5, styles)) > 0.92


def test_double_reading_finds_the_styles_and_derives_the_unread_one():
    truth, reports = masks(2, cases=30)
    present = np.random.default_rng(0).random((30, 6)).argsort(1) < 2
    model = fit(reports, present=present)
    order = model.preferences_[:2].argmax(1)
    assert np.array_equal(model.preferences_.argmax(1), np.tile(order, 3)) and len(set(order)) == 2
    for case, readers, styles in zip(model.review(reports, present), present, truth, strict=True):
        for style, column in enumerate(order):
            assert case.origins[column] == ("drawn" if readers[style::2].any() else "derived")
            assert dice(case.labels[column] > 0.5, styles[style]) > 0.85


def test_two_readers_who_contradict_each_other_leave_no_style_empty():
    reports = np.pad(masks(3)[1], ((0, 0), (0, 0), (0, 32), (0, 0)))
    model, cases = fit(reports), reports[:2]
    cases[0, 2], cases[1, 2] = cases[0, 2, ::-1], 0
    flipped, empty = model.review(cases, [[1, 0, 1, 0, 0, 0]] * 2)
    assert (flipped.disputed, flipped.blunders, list(empty.blunders)) == ([0, 2], {}, [2])
    assert all((case.labels > 0.5).any((1, 2)).all() for case in (flipped, empty))


def test_memory_follows_the_number_of_masks():
    def peak_with(raters):
        rng, present = np.random.default_rng(0), np.zeros((60, raters), bool)
        present[np.arange(240) // 4, np.arange(240) % raters] = True
        reports = np.zeros((60, raters, 16), np.uint8)
        reports[present] = np.arange(16) < rng.integers(5, 12, (240, 1))
        tracemalloc.start()
        try:
            LabelClustering(2, "bernoulli", restarts=1).fit(reports, present=present)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak_with(24)
    assert peak_with(240) < 2 * few


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_models_give_what_they_gave(version, tmp_path):
    expected = {1: [1378.27, 2699.32], 2: [1378.27, 2699.32], 3: [2714.57, 1337.36]}[version]
    model = LabelClustering.load(FIXTURES / f"format{version}/clustering.json")
    model.save(tmp_path / "again.json")
    for each in (model, LabelClustering.load(tmp_path / "again.json")):
        assert each.predict(masks(5)[1]).sum((0, 2, 3)) == pytest.approx(expected, abs=0.05)
    assert model.refit(masks(5)[1]).outline_error_.max() < 1.2
