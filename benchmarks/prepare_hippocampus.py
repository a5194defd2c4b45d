"""Turn the Medical Segmentation Decathlon's Task 4 into a cohort like the benchmarks'.

    python benchmarks/prepare_hippocampus.py Task04_Hippocampus data/hippocampus

The files are copied unchanged. The source gives no subject IDs, so volumes 2n-1 and 2n, whose
intensities are alike, are taken as one patient. The splits have the measured cohort's numbers of
patients, but need not hold the same ones. This script has been tried only on generated files in
that layout.

Credit: Vanderbilt University Medical Center, Medical Segmentation Decathlon Task 4 (Simpson et al.,
arXiv:1902.09063). CC BY-SA 4.0.
"""

from collections import defaultdict

from prepare_shared import deal, read_options, scan_files, write_manifest

from medpriv.support.files import write_atomically

SIZES = {"train": 110, "test": 20}


def main() -> None:
    options, rows = read_options(__doc__, "the folder that holds imagesTr and labelsTr"), []
    volumes = defaultdict(list)
    # The pattern passes over the archive's ._hippocampus_* files, which are not scans.
    for image in sorted(options.source.glob("imagesTr/hippocampus_*.nii.gz")):
        if not (mask := options.source / "labelsTr" / image.name).is_file():
            raise SystemExit(f"{mask} is missing. Unpack the download again.")
        name = image.name.removesuffix(".nii.gz")
        volumes[f"S{(int(name.split('_')[1]) + 1) // 2:03}"].append((name, image, mask))
    for patient, split in deal(volumes, SIZES).items():
        for name, *sources in volumes[patient]:
            for source, file in zip(sources, scan_files(name), strict=True):
                write_atomically(options.output / file, source.read_bytes())
            rows.append([patient, "VU", split, *scan_files(name)])
    write_manifest(options.output, rows)


if __name__ == "__main__":
    main()
