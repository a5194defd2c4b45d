"""Opening every file of a cohort before anything is trained or spent."""

from collections import Counter
from collections.abc import Sequence

from medpriv._errors import MedprivError
from medpriv._progress import Progress, no_progress
from medpriv.volumes.manifest import Case, raise_faults
from medpriv.volumes.scans import Spacing, read_image, read_mask, voxel_hash, working_shape


def check_cases(
    cases: Sequence[Case],
    channels: int | None,
    classes: int,
    progress: Progress = no_progress,
    spacing: Spacing = (None, None, None),
) -> int:
    """Raise one error that lists the faulty files. Return the number of channels."""
    faults: list[str] = []
    counts: dict[Case, int] = {}
    owners: dict[str, Case] = {}
    for done, case in enumerate(cases, 1):
        try:
            values, grid = read_image(case.images, channels)
            working_shape(grid, spacing)
            counts[case] = values.shape[3]
            voxels = voxel_hash(values, grid)
            if (owner := owners.setdefault(voxels, case)).patient != case.patient:
                faults.append(
                    f"{case.images[0]}: the same scan is filed under {owner.patient} and "
                    f"{case.patient}, which would break the guarantee. Give each person one ID."
                )
            if case.mask:
                read_mask(case.mask, grid, classes)
        except MedprivError as error:
            faults.append(str(error))
        progress("Checking files", done, len(cases))
    usual = Counter(counts.values()).most_common(1)[0][0] if counts else 0
    faults += [
        f"{case.images[0]}: the scan has {count} channel(s), but most others have {usual}."
        for case, count in counts.items()
        if count != usual
    ]
    raise_faults(faults)
    return usual
