"""What a fit's patients and starting weights bring with them."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from safetensors.torch import load_file

from medpriv import BudgetError, MedprivError
from medpriv.privacy.people import Person
from medpriv.privacy.provenance import Provenance, weight_marks
from medpriv.privacy.register import standing_register
from tests.dpsgd.support import Module, loader, nothing_was_charged, privacy, trainer
from tests.privacy.support import expose, spend

IDS = [f"P{number}" for number in range(12)]


def stated(module=None, callback=None, **options):
    callback = callback or privacy(**options)
    trainer(callback, max_steps=2).fit(module or Module(), loader())
    return callback.statement()["epsilon"]


def learner():
    """Its layers are large enough to be known after rounding."""
    layers = torch.nn.Linear(3, 16), torch.nn.Linear(16, 1)
    return Module(torch.nn.Sequential(*layers), learning_rate=0.1)


def test_fits_add_up_with_no_option_set_and_in_any_ledger():
    callback = privacy()
    assert [stated(callback=callback), stated(callback=callback)] == [8, 16]
    assert stated(ledger="far/a.ledger", epsilon=1) == 17
    assert stated(cohort="others") == stated(patient_ids=IDS) == 8
    assert callback.statement().items() >= {"epsilon": 17, "run_epsilon": 8}.items()


@pytest.mark.parametrize("ids", [torch.arange(12.0), [b"%d" % n for n in range(12)]])
def test_an_id_is_the_same_in_any_type(ids):
    assert [stated(), stated(patient_ids=ids)] == [8, 16]


def test_a_fit_knows_a_studys_patient_by_their_dicom_id():
    spend("study/a.ledger", "study", [Person.of("alias", "", ["P3"])])
    assert stated(patient_ids=IDS) == 10


def test_a_cap_follows_its_patients_also_through_a_copied_or_pickled_callback():
    assert stated(patient_ids=IDS, lifetime_epsilon=9) == 8
    callback = privacy(patient_ids=IDS, ledger="site.ledger")
    for twin in (callback, copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
        with pytest.raises(BudgetError, match="lifetime cap"):
            stated(callback=twin)
    with pytest.raises(BudgetError, match="lifetime cap"):
        stated(patient_ids=IDS, lifetime_epsilon=99)
    assert nothing_was_charged()


def test_the_default_schedule_shares_a_cap_by_its_filter():
    options = {"epsilon": 4, "schedule": "pur", "lifetime_epsilon": 9, "lifetime_delta": 4e-5}
    assert [stated(**options) for _ in range(3)] == [4, 8, 9]


def test_exposed_patients_are_refused_before_a_step():
    expose("study/study.exposed.ledger", "open", ["P3"])
    with pytest.raises(BudgetError, match="without noise"):
        stated(patient_ids=IDS, ledger="site.ledger")
    assert nothing_was_charged()


def loaded(state):
    (module := learner()).load_state_dict(state)
    return module


def from_checkpoint(path):
    return Module.load_from_checkpoint(path, network=learner().network)


STARTS = {
    "the module itself": lambda own: own,
    "one layer": lambda own: Module(torch.nn.Sequential(learner().network[0], own.network[1])),
    "a checkpoint": lambda _: from_checkpoint("whole.ckpt"),
    "earlier weights alone": lambda _: from_checkpoint("saved/step=3.ckpt"),
    "a release": lambda _: loaded(load_file("release/weights.safetensors")),
    "float16": lambda own: loaded(own.half().state_dict()),
    "bfloat16": lambda own: loaded(own.bfloat16().state_dict()),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_weights_bring_their_cost_to_other_patients(start):
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, save_weights_only=True)
    fit = trainer(callback := privacy(), saver, enable_checkpointing=True)
    fit.fit(module := learner(), loader())
    fit.save_checkpoint("whole.ckpt")
    callback.write_release("release")
    assert stated(start(module), epsilon=1, cohort="others", ledger="far/a.ledger") == 9


def test_weights_cost_their_own_patients_nothing_more_and_a_chain_counts_once():
    module = learner()
    assert [stated(module), stated(module, epsilon=1)] == [8, 9]
    assert stated(module, epsilon=2, cohort="others") == 11


def test_untrained_layers_and_first_weights_bring_no_cost():
    (module := learner()).network[0].requires_grad_(False)
    first = copy.deepcopy(module)
    assert stated(module) == stated(first, cohort="others") == 8


def test_a_checkpoint_from_before_the_first_step_brings_no_cost():
    saver = LambdaCallback(on_train_start=lambda fit, _: (fit.save_checkpoint("0.ckpt"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        trainer(privacy(), saver).fit(Module(), loader())
    trainer(callback := privacy()).fit(Module(), loader(), ckpt_path="0.ckpt")
    assert callback.statement()["epsilon"] == 8


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_weights_that_a_hook_loads_too_late_are_refused_before_a_step(hook):
    stated(trained := learner())
    late = LambdaCallback(**{hook: lambda _, own: own.load_state_dict(trained.state_dict())})
    with pytest.raises(MedprivError, match="too late"):
        trainer(privacy(cohort="others", ledger="site.ledger"), late).fit(learner(), loader())
    assert nothing_was_charged()


def test_weights_made_without_noise_must_be_declared_public():
    marks = weight_marks((module := learner()).state_dict().values())
    standing_register().note_product(marks, Provenance(private=False, study="plain"))
    with pytest.raises(MedprivError, match="NOT PRIVATE"):
        stated(module)
    assert stated(module, weights_are_public=True) == 8


def test_weights_of_a_fit_that_was_set_aside_cannot_be_used():
    stated(module := learner(), callback := privacy())
    standing_register().put_aside(callback.statement()["study"], "Dr Lee")
    with pytest.raises(MedprivError, match="set aside"):
        stated(module)
    assert stated() == 8 and not Path("privacy").exists()
