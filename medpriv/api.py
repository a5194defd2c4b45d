"""What the commands do, as Python functions. PyTorch is imported only when one is called."""

import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from medpriv.adapting.run import Adaptation
    from medpriv.models.model import Segmenter
    from medpriv.study.run import Release


def run_study(
    config: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> "Release":
    """Run or resume a study on this machine, as ``medpriv train`` does. It spends privacy.

    The release is (epsilon, delta)-differentially private for each train and validation patient,
    with all their scans, unless its statement says ``"private": false``. The stated epsilon is the
    total of every run that the standing record holds for the patient who has spent most.

        release = run_study("demo", "runs/a", {"privacy.epsilon": 4})
        print(release.statement["epsilon"], release.scores)

    Args:
        config: A YAML file, or the name of a stock config such as ``demo``.
        output: The run's folder, in place of the config's own.
        overrides: Settings by their dotted keys, such as ``{"privacy.epsilon": 4}``.

    Returns:
        The release, with its ``folder``, ``statement``, ``model`` and public ``scores``.

    Raises:
        MedprivError: If a setting or a file is refused. Nothing has been spent on it.
        BudgetError: If the run would pass a lifetime cap.
    """
    from medpriv.study.config_file import find_config, load_config

    place = {} if output is None else {"output": Path(output)}
    study = load_config(find_config(Path(config)), {**(overrides or {}), **place})

    from medpriv.study.run import run_setup
    from medpriv.study.setups import OneMachine

    return run_setup(OneMachine(study))


def load_model(folder: str | PathLike[str]) -> "Segmenter":
    """Load a run's ``release/model`` folder, onto a GPU if there is one.

    The model keeps the guarantee of its release however often it is used, so labelling spends no
    privacy. An adapted model has no guarantee, and a warning says so.

        mask = load_model("runs/a/release/model").label("scan.nii.gz")

    Raises:
        MedprivError: If the folder holds no model, or a damaged one.
    """
    from medpriv.models import loading
    from medpriv.privacy.provenance import ADAPTED, ADAPTED_BY
    from medpriv.support.devices import pick_device

    loaded = loading.load_model(Path(folder))
    loaded.to(pick_device())
    if loading.is_adapted(Path(folder)):
        logging.getLogger("medpriv").warning("Warning: the model %s is %s", folder, ADAPTED)
        # So that the callback refuses them on a machine that has no record of the adapting too.
        made_by = loading.provenance_of(Path(folder)).model_dump_json()
        for layer in (each for part, _ in loaded.networks() for each in part.network.modules()):
            vars(layer)[ADAPTED_BY] = made_by
    return loaded


def adapt_model(
    model: str | PathLike[str],
    cases: str | PathLike[str],
    output: str | PathLike[str],
    *,
    cohort: str = "",
) -> "Adaptation":
    """Tune a released model on a hospital's own patients, as ``medpriv adapt`` does.

    It spends no privacy. The new model in ``output`` is NOT PRIVATE, and must stay in the hospital.

        result = adapt_model("release/model", "cases.csv", "our_model")
        print(result.dice_before, result.dice_after)

    Patients who have withdrawn are left out. If the site's config sets a ``cohort``, give it here
    too, so that their IDs are recognised.

    Raises:
        MedprivError: If ``output`` exists, a file is refused, or there is only one train patient.
    """
    from medpriv.adapting.run import adapt

    return adapt(Path(model), Path(cases), Path(output), cohort)
