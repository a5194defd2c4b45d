"""Laying a one-machine study out as separate sites and a coordinator, for rehearsals."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from medpriv.protocol.roster import COORDINATOR, Keys, Roster
from medpriv.rounds.method import methods
from medpriv.study.config import StudyConfig
from medpriv.study.config_file import dump_config
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.identities import Identities
from medpriv.support.names import file_name
from medpriv.volumes.manifest import PRIVATE_SPLITS, Case, Manifest, read_manifest
from medpriv.volumes.table import write_table

_SITES_OWN = ("ledgers", "lifetime_epsilon", "lifetime_delta")


def split_study(config: StudyConfig, folder: Path) -> StudyConfig:
    """Write ``sites/SITE/site.yaml`` for each site, and ``coordinator.yaml``, which is returned."""
    data, privacy, folder = config.data, config.privacy, folder.absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    manifest = data.declared(read_manifest(data.manifest_path(folder), sequences=data.channels))
    policy: dict[str, object] = {
        "raw_sums": privacy.trust == "aggregator",
        "max_epsilon": privacy.epsilon,
        "unsigned": True,
        "methods": list(methods()),
    }
    sizes = {s: {n: len(own) for n, own in manifest.sites(s).items()} for s in PRIVATE_SPLITS}
    if backbone := config.model.backbone:
        policy["backbones"] = [backbone.name]
    keys, ledgers = {}, privacy.ledgers
    if is_signed := privacy.trust == "secure_sum" or config.roster is not None:
        policy["colluders"] = privacy.colluders
        policy["min_sites"] = min(map(len, filter(None, sizes.values())))
        keys[COORDINATOR] = Keys.load_or_create(folder / "coordinator.keys").public
    for name in sorted({*sizes["train"], *sizes["validation"]}):
        if not name.replace("-", "").replace("_", "").isalnum() or name in ("server", COORDINATOR):
            raise MedprivError(f"Name the site {name} with letters, digits, - and _ only.")
        home = folder / "sites" / name
        own = [c for c in manifest.cases if c.site == name and c.split in PRIVATE_SPLITS]
        _write_manifest(home / "cases.csv", manifest, own)
        site = {
            "name": name,
            "cases": "cases.csv",
            "ledger": str(ledgers / f"{file_name(name)}.ledger") if ledgers else "site.ledger",
            **privacy.model_dump(include={*_SITES_OWN} - {"ledgers"}),
            **data.model_dump(include=set(Identities.model_fields)),
            "policy": policy,
            "round_seconds": 0.01,
            "plugins": list(map(str, config.plugins)),
            "workers": 1,
            **config.runtime.model_dump(include={"accelerator", "precision"}),
        }
        if isinstance(outside := config.own.outside, Path):
            site["teachers"] = str(outside / name)
        if is_signed:
            site["roster"] = "../../roster.yaml"
            keys[name] = Keys.load_or_create(home / "private/site.keys").public
        write_atomically(home / "site.yaml", yaml.safe_dump(site, sort_keys=False))
    shared = [case for case in manifest.cases if case.split not in PRIVATE_SPLITS]
    _write_manifest(public := folder / "public.csv", manifest, shared)
    own_data: dict[str, object] = {"phantoms": None, "public_patients": ()}
    if not data.cases and data.test_is_public is None:
        own_data["test_is_public"] = True
    changes = {
        "data": data.model_copy(update=own_data | {"cases": public if shared else None}),
        "sites": sizes["train"],
        "privacy": privacy.model_copy(update=dict.fromkeys(_SITES_OWN)),
        "validation": config.validation.model_copy(update={"sites": sizes["validation"]}),
        "output": config.output.absolute(),
    }
    if is_signed:
        Roster(keys).save(folder / "roster.yaml")
        changes |= {"roster": folder / "roster.yaml", "keys": folder / "coordinator.keys"}
    coordinator = config.model_copy(update=changes)
    write_atomically(folder / "coordinator.yaml", dump_config(coordinator))
    return coordinator


def _write_manifest(path: Path, manifest: Manifest, cases: Sequence[Case]) -> None:
    images = [f"image_{name}" for name in manifest.sequences] or ["image"]
    rows = [[c.patient, c.site, c.split, *c.images, c.mask or ""] for c in cases]
    write_table(path, [["patient", "site", "split", *images, "mask"], *rows], for_people=False)
