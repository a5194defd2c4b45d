import numpy as np
import pytest
import SimpleITK
import torch
from hypothesis import given, settings, strategies
from scipy import stats

from medpriv import LabelClustering, MedprivError
from medpriv.clustering.cases import CompactCases, Reports
from medpriv.clustering.gaussian import compact_numbers
from tests.clustering.support import dice, masks, numbers

MODELS = {"gaussian": numbers, "bernoulli": masks}


@pytest.mark.filterwarnings("ignore:.*converge")
@pytest.mark.parametrize("optimiser", ["variational", "descent"])
@settings(max_examples=8)
@given(seed=strategies.integers(0, 999), styles=strategies.integers(1, 4))
def test_the_objective_never_falls(optimiser, seed, styles):
    labels, reports = numbers(seed)
    present = np.random.default_rng(seed).random(reports.shape[:2]) < 0.8
    present[:, 0] = True
    feedback = {case: (0, labels[case, 0]) for case in range(seed % 4)}
    options = {"optimiser": optimiser, "restarts": 1, "max_steps": 50}
    model = LabelClustering(styles, **options).fit(reports, feedback, present)
    assert np.diff(model.objective_).min() >= -1e-6 * abs(model.objective_[-1])


def test_the_gaussian_evidence_is_that_of_a_dense_multivariate_normal():
    noise, styles = np.array([0.5, 1.0, 2.0, 0.7]), np.eye(3)[[0, 0, 1, 2]]
    shares = np.vstack([styles, np.zeros(3)])[None]
    gaps = []
    for spread, seed in ((0.5, 0), (2.0, 1), (1.0, 2)):
        reports = np.random.default_rng(seed).normal(size=(4, 7))
        errors = LabelClustering.from_parameters(styles, noise, spread)._clients.errors
        cases = CompactCases.stack([compact_numbers(Reports([*reports, None], -1))])
        covariance = 1e6 + spread**2 * styles @ styles.T + np.diag(noise**2)
        dense = stats.multivariate_normal(cov=covariance).logpdf(reports.T).sum()
        gaps.append(errors.expect(cases, shares).evidence[0] - dense)
    assert np.ptp(gaps) < 1e-3


def test_known_styles_give_the_precision_weighted_mean():
    model = LabelClustering.from_parameters([[1, 0], [1, 0], [0, 1]], [0.1, 0.2, 0.1])
    assert model.predict(torch.tensor([[1.0, 2.0, 100.0]]))[0] == pytest.approx(
        [1.2, 100], abs=0.01
    )


def test_fitting_finds_preferences_noise_and_the_number_of_styles():
    noise = np.linspace(0.2, 1, 9)
    labels, reports = numbers(0, cases=60, clients=9, styles=3, noise=noise)
    model = LabelClustering("auto", restarts=2).fit(reports)
    order = model.preferences_[:3].argmax(1)
    assert model.converged_ and model.preferences_.shape == (9, 3)
    assert (model.preferences_.argmax(1) == np.tile(order, 3)).all()
    assert model.noise_ == pytest.approx(noise, abs=0.15)
    assert np.abs(model.predict(reports)[:, order] - labels).mean() < 0.3
    assert (LabelClustering().fit(reports, known_noise=2).noise_ >= 2).all()


@pytest.mark.parametrize("optimiser", ["variational", "descent"])
@pytest.mark.parametrize("error_model", MODELS)
def test_corrections_are_honoured_exactly(error_model, optimiser):
    labels, reports = MODELS[error_model](1)
    model = LabelClustering(2, error_model, optimiser=optimiser)
    model.fit(reports, {2: (1, labels[2, 1])})
    style = model.preferences_[1].argmax()
    assert np.array_equal(model.predict(reports)[2, style], labels[2, 1])
    later = model.predict(reports[:1], feedback={0: (1, labels[0, 1])})
    assert np.array_equal(later[0, style], labels[0, 1])


@pytest.mark.parametrize("error_model", MODELS)
@pytest.mark.parametrize("clients", [1, 3])
def test_identical_empty_and_lone_reports_come_back(error_model, clients):
    reports = MODELS[error_model](2)[1][:3, :1].repeat(clients, 1)
    reports[1] = 0
    for given_reports in (reports, reports[1:2]):
        model = LabelClustering(2, error_model).fit(given_reports)
        assert np.allclose(model.predict(given_reports), given_reports[:, :1], atol=1e-6)
        assert np.isfinite(model.noise_).all() and np.allclose(model.preferences_.sum(1), 1)


def test_what_absent_clients_hold_is_never_read():
    reports, present = numbers(3)[1], np.random.default_rng(0).random((12, 6)) < 0.7
    results = [
        LabelClustering().fit(filled, present=present).predict(filled, present)
        for filled in (reports, np.where(present[..., None], reports, np.nan))
    ]
    assert np.array_equal(*results)


def test_mask_styles_are_kept_and_the_careless_client_is_found():
    truth, reports = masks(0, errors=(0.6, 0.6, 0.9, 0.9, 0.7, 0.7, 4))
    model = LabelClustering("auto", "bernoulli").fit(reports)
    drawn = model.predict(reports)[:, model.preferences_[:2].argmax(1)] > 0.5
    assert (model.distinct_styles_, model.noise_.argmax()) == (2, 6)
    assert dice(drawn, truth) > 0.05 + dice((reports.mean(1) > 0.5)[:, None].repeat(2, 1), truth)


def test_with_one_true_style_every_style_matches_staple():
    truth, reports = masks(1, margins=(0,))
    drawn = LabelClustering(3, "bernoulli").fit(reports).predict(reports) > 0.5
    images = ([SimpleITK.GetImageFromArray(np.uint8(mask)) for mask in case] for case in reports)
    fused = np.array([SimpleITK.GetArrayFromImage(SimpleITK.STAPLE(i)) > 0.5 for i in images])
    assert min(dice(drawn[:, m], truth[:, 0]) for m in range(3)) > dice(fused, truth[:, 0]) - 0.005


def test_a_style_with_one_follower_is_kept_when_it_is_steadily_larger():
    reports = masks(2, margins=(0, 0, 4), errors=(0.5, 0.5, 0.5))[1]
    assert LabelClustering(2, "bernoulli").fit(reports).preferences_.argmax(1).tolist() == [0, 0, 1]


def test_several_classes_give_probabilities_by_class():
    (truth, outer), (core, inner) = masks(3), masks(3, margins=(-3, -3))
    reports = outer.astype(int) + inner
    model = LabelClustering(2, "bernoulli").fit(reports)
    chances = model.predict(reports)[:, model.preferences_[:2].argmax(1)]
    assert chances.shape == (8, 2, 3, 32, 32) and np.allclose(chances.sum(2), 1, atol=1e-5)
    assert (chances.argmax(2) == truth.astype(int) + core).mean() > 0.96


@pytest.mark.parametrize("error_model", MODELS)
def test_a_saved_model_predicts_alike_and_a_refit_keeps_its_numbers(tmp_path, error_model):
    reports = MODELS[error_model](4)[1]
    model = LabelClustering(2, error_model).fit(reports)
    model._columns = model._columns[::-1]
    model.save(tmp_path / "model.json")
    loaded = LabelClustering.load(tmp_path / "model.json")
    assert np.array_equal(loaded.predict(reports), model.predict(reports))
    assert (loaded.refit(reports).preferences_.argmax(1) == model.preferences_.argmax(1)).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: LabelClustering(0), "n_styles"),
        (lambda: LabelClustering().predict([[1.0]]), "Call fit"),
        (lambda: LabelClustering().fit(np.zeros(3)), "cases, clients"),
        (lambda: LabelClustering().fit([[np.zeros(2), np.zeros(3)]]), "different grids"),
        (lambda: LabelClustering().fit([[1, np.nan]]), "finite"),
        (lambda: LabelClustering().fit([[1, 2]], present=[[False, False]]), "No client"),
        (lambda: LabelClustering().fit([[1, 2]], {0: (5, 1)}), "feedback"),
        (lambda: LabelClustering().fit([[1, 2]]).predict([[1, 2, 3]]), "2 clients"),
        (lambda: LabelClustering(2, "bernoulli").fit([[[0, 2.5]]]), "labels 0, 1, 2"),
        (lambda: LabelClustering.from_parameters([[0.2, 0.2]], [1]), "add up to 1"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(MedprivError, match=cause):
        call()
