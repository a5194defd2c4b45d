"""Labels and a student in each site's own style, from noisy values and public scans alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medpriv.clustering.estimator import LabelClustering
from medpriv.clustering.folder import label_maps
from medpriv.coordinator.maker import ModelMaker
from medpriv.coordinator.public import PublicStudy
from medpriv.models.model import Model, Segmenter
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_json
from medpriv.support.spec import digest
from medpriv.volumes.preparing import prepare_mask
from medpriv.volumes.scans import read_image
from medpriv.volumes.store import StoredScan

FORMAT = 1


@dataclass(frozen=True)
class Styles:
    """A student for each style, and which one each site prefers."""

    students: list[Model] = field(default_factory=list)
    #: The index of each site's preferred style.
    of_site: dict[str, int] = field(default_factory=dict)


def style_folder(study: PublicStudy, style: int) -> Path:
    return study.draft / "styles" / f"style{style + 1}"


def styles_stage(study: PublicStudy) -> list[str]:
    if (count := study.recipe.styles) is None:
        return []
    if len(study.sizes) < count or not study.images:
        raise MedprivError(f"styles: {count} needs that many sites, and rows with split 'public'.")
    return [
        f"Cluster the sites into {count} styles and train a student in each, at no further cost"
    ]


def teach_styles(
    maker: ModelMaker, clustering: LabelClustering, labelled: Iterable[Sequence[StoredScan]]
) -> Styles:
    """Train a student on each style's labelled scans."""
    students = []
    for number, scans in enumerate(labelled, 1):
        labels = digest([scan.foreground_points().tolist() for scan in scans])
        student = maker.train_student(scans, f"Student {number}", f"style{number}", labels)
        students.append(student)
    return styles_of(maker.study, clustering, students)


def styles_of(study: PublicStudy, clustering: LabelClustering, students: list[Model]) -> Styles:
    """Write down which style each site prefers."""
    rows = dict(zip(clustering.client_names, clustering.preferences_, strict=True))
    of_site = {site: int(row.argmax()) for site, row in rows.items()}
    sites = {
        site: {"style": f"style{of_site[site] + 1}", "preferences": row.round(3).tolist()}
        for site, row in rows.items()
    }
    write_json(study.draft / "styles/sites.json", {"format": FORMAT, "sites": sites})
    return Styles(students, of_site)


def styles_of_models(maker: ModelMaker, models: Mapping[str, Segmenter]) -> Styles:
    """Cluster what the sites' private models draw on the public scans."""
    study = maker.study
    if (count := study.recipe.styles) is None:
        return Styles()
    drawn = [
        np.stack([model.segment(values, grid) for model in models.values()])
        for values, grid in map(read_image, study.images)
    ]
    clustering = LabelClustering(count, "bernoulli").fit(drawn)
    clustering.client_names = list(models)
    labelled: list[list[StoredScan]] = [[] for _ in range(count)]
    for public, masks, name in zip(study.scans, drawn, study.label_names, strict=True):
        for style, labels in enumerate(label_maps(clustering, clustering.predict([masks])[0])):
            study.task.write_mask(style_folder(study, style) / "labels" / name, labels, public.grid)
            mask = prepare_mask(labels, public.grid, study.task)
            labelled[style].append(
                StoredScan.create(study.scratch, public.scan.image(), mask, public.scan.spacing)
            )
    # Models that never left their start have nothing to teach it.
    is_taught = {model.digest() for model in models.values()} != {maker.new_model().digest()}
    return teach_styles(maker, clustering, (scans * is_taught for scans in labelled))
