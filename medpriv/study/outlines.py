"""The outline of a study for its forecast: from stated sizes, or from its own scans."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medpriv.coordinator.heads import HeadWorkshop
from medpriv.coordinator.method import Method
from medpriv.models.cost import ScanSizes
from medpriv.planning.outline import Outline
from medpriv.study.config import StudyConfig
from medpriv.study.wiring import Wiring
from medpriv.support.errors import MedprivError
from medpriv.support.progress import no_progress
from medpriv.volumes.formats import count_channels
from medpriv.volumes.geometry import MAX_VALUES
from medpriv.volumes.manifest import Case, Manifest, read_manifest
from medpriv.volumes.phantoms import PhantomSpec
from medpriv.volumes.sequences import unnamed_channels

_HEAD_MM = (240.0, 240.0, 155.0)
_USUAL_PUBLIC = 10
_SAMPLE = 8


def stated_outline(
    config: StudyConfig,
    shape: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    public: int | None = None,
    test: int | None = None,
) -> Outline:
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
    return Outline(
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


def own_outline(wiring: Wiring, method: Method) -> Outline:
    """A coordinator whose sites are elsewhere assumes one scan a patient, like its own scans."""
    config, manifest, brief = wiring.config, wiring.manifest, wiring.brief
    splits = manifest.split("train"), manifest.split("public"), _scored(manifest)
    train, public, scored = (_measured(wiring, cases) for cases in splits)
    if wiring.link and (public.count or scored.count):
        train = replace(public if public.count else scored, count=sum(brief.sizes.values()))
    workshop = method.workshop
    return Outline(
        brief.recipe,
        brief.task,
        brief.sizes,
        replace(train, count=0) if config.control else train,
        public,
        scored,
        backbone=workshop.reader.backbone if isinstance(workshop, HeadWorkshop) else None,
        workers=config.runtime.workers,
        labelled=sum(map(bool, brief.public_masks)),
        generated=not config.data.cases and not wiring.link,
    )


def _measured(wiring: Wiring, cases: Sequence[Case]) -> ScanSizes:
    """Average a few scans' sizes. Their check is usually remembered, so no file is read again."""
    sample = replace(wiring.manifest, cases=tuple(cases[:: len(cases) // _SAMPLE + 1]))
    findings = wiring.config.data.survey(sample, no_progress).findings
    sizes = [(f.grid.ras_shape, f.grid.ras_spacing) for f in findings if f.grid]
    shape, extent = np.cumprod(sizes or np.ones((1, 2, 3)), 1).mean(0).tolist()
    return ScanSizes(len(cases), tuple(map(round, shape)), tuple(extent))


def _scored(manifest: Manifest) -> list[Case]:
    return manifest.split("test") + manifest.split("validation")


def _phantom_shape(spec: PhantomSpec) -> tuple[int, ...]:
    return spec.size, spec.size, round(0.4 * spec.size)
