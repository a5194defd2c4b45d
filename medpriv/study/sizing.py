"""The sizes of a study for its forecast: from stated sizes, or from its own scans."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from medpriv.coordinator.heads import HeadMaker
from medpriv.coordinator.method import Coordinator
from medpriv.coordinator.settings import Recipe
from medpriv.features.settings import BackboneSpec
from medpriv.models.cost import ScanSizes
from medpriv.planning.sizes import SizedStudy
from medpriv.privacy.statement import Trust
from medpriv.rounds.method import methods
from medpriv.study.config import StudyConfig
from medpriv.study.wiring import Wiring
from medpriv.support.errors import MedprivError
from medpriv.volumes.formats import count_channels
from medpriv.volumes.geometry import MAX_VALUES
from medpriv.volumes.manifest import Case, Manifest, read_manifest
from medpriv.volumes.phantoms import PhantomSpec
from medpriv.volumes.sequences import unnamed_channels

_HEAD_MM = (240.0, 240.0, 155.0)
_USUAL_PUBLIC = 10


def stated_sizes(
    config: StudyConfig,
    shape: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    public: int | None = None,
    test: int | None = None,
) -> SizedStudy:
    """What is not stated comes from the config's manifest or phantoms, or is a usual value."""
    data, sites, per_patient, channels = config.data, dict[str, int](), 1.0, 1
    counts, labelled = [_USUAL_PUBLIC, 0], None
    if phantoms := None if data.cases else data.phantoms:
        sites = {f"Site {n + 1}": phantoms.patients_per_site for n in range(phantoms.sites)}
        counts = [phantoms.public, phantoms.test + phantoms.validation]
        shape, per_patient, channels = shape or _phantom_shape(phantoms), 7 / 6, 2
    elif data.cases and data.cases.is_file():
        manifest = data.declared(read_manifest(data.cases, sequences=data.channels))
        sites = {site: len(patients) for site, patients in manifest.sites().items()}
        per_patient = len(manifest.split("train")) / sum(sites.values()) if sites else 1
        counts = [len(manifest.split("public")), len(_scored(manifest))]
        labelled = sum(bool(case.mask) for case in manifest.split("public"))
        first = (count_channels(case.images[0]) for case in manifest.cases)
        channels = len(manifest.sequences) or next(first, 1) or 1
    if not (sites := config.sites or sites):
        raise MedprivError(
            "Name the sites and their numbers of patients: --sites '{North: 30, South: 22}'."
        )
    if not shape:
        raise MedprivError("Give a scan's size in voxels, for example: --shape 240 240 155.")
    if min(shape) < 1 or np.prod(shape, dtype=float) > MAX_VALUES:
        raise MedprivError(f"--shape needs positive lengths, and at most {MAX_VALUES:,} voxels.")
    if spacing and not all(0.001 <= mm <= 1000 for mm in spacing):
        raise MedprivError("--spacing needs a voxel's three lengths in millimetres.")
    public, test = counts[0] if public is None else public, counts[1] if test is None else test
    if not 0 <= min(public, test) <= max(public, test) <= 10**9:
        raise MedprivError("--public and --test are numbers of scans.")
    extent = tuple(np.multiply(shape, spacing).tolist()) if spacing else _HEAD_MM
    train = ScanSizes(round(per_patient * sum(sites.values())), tuple(shape), extent)
    return SizedStudy(
        config.recipe(),
        data.task(data.channels or unnamed_channels(channels)),
        sites,
        train,
        replace(train, count=public),
        replace(train, count=test),
        workers=config.runtime.workers,
        labelled=data.public_masks_are_usable * (public if labelled is None else labelled),
        generated=bool(phantoms),
    )


def own_sizes(wiring: Wiring, coordinator: Coordinator) -> SizedStudy:
    """A coordinator whose sites are elsewhere assumes one scan a patient, like its own scans."""
    config, manifest, study = wiring.config, wiring.manifest, coordinator.study
    splits = manifest.split("train"), manifest.split("public"), _scored(manifest)
    train, public, scored = (_measured(wiring, cases) for cases in splits)
    if wiring.link and (public.count or scored.count):
        train = replace(public if public.count else scored, count=sum(study.sizes.values()))
    maker = coordinator.maker
    return SizedStudy(
        study.recipe,
        study.task,
        study.sizes,
        replace(train, count=0) if config.control else train,
        public,
        scored,
        backbone=maker.reader.backbone if isinstance(maker, HeadMaker) else None,
        workers=config.runtime.workers,
        labelled=sum(map(bool, study.public_masks)),
        generated=wiring.is_generated,
    )


def choices_for(config: StudyConfig) -> Iterator[Recipe]:
    """Keep every setting but the method and the trust. A backbone is added where one is needed."""
    for method in methods().values():
        if not (method.is_private and method.split == "train"):
            continue
        recipe = config.model_copy(update={"method": method.name}).recipe()
        if method.needs_backbone and not recipe.model.backbone:
            recipe = replace(
                recipe, model=recipe.model.model_copy(update={"backbone": BackboneSpec()})
            )
        trusts = [trust for trust in get_args(Trust) if trust not in method.refused_trusts]
        for own in recipe.own.variants():
            for trust in trusts if method.by_rounds else trusts[:1]:
                has_styles = method.gives_styles and trust == "site" and not own.is_pooled
                yield replace(
                    recipe, own=own, trust=trust, styles=recipe.styles if has_styles else None
                )


def _measured(wiring: Wiring, cases: Sequence[Case]) -> ScanSizes:
    wanted = {case.images for case in cases}
    return ScanSizes.mean(
        [f.grid for f in wiring.survey.findings if f.grid and f.case.images in wanted]
    )


def _scored(manifest: Manifest) -> list[Case]:
    return manifest.split("test") + manifest.split("validation")


def _phantom_shape(spec: PhantomSpec) -> tuple[int, ...]:
    return spec.size, spec.size, round(0.4 * spec.size)
