"""Folders as people really keep them. Only names matter to these layouts, so files are empty."""

import json
from pathlib import Path

import pytest

from medpriv.volumes.layouts.people import person_at, person_of
from tests.helpers import medpriv, read_csv

PUBLIC = "--unlabelled-are-public"


@pytest.fixture
def manifest(tmp_path, monkeypatch, capsys):
    """Make the files below set/, and return the manifest's rows and all that was printed."""
    monkeypatch.chdir(tmp_path)

    def run(files, *options, status=0, **described):
        for name in files.split():
            path = Path("set", name if "." in name else f"{name}.nii.gz")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        if described:
            content = {"channel_names": {"0": "FLAIR"}, "labels": {"lesion": 1}} | described
            Path("set/dataset.json").write_text(json.dumps(content))
        Path("set/cases.csv").unlink(missing_ok=True)
        assert medpriv("manifest", "set", *options) == status
        return [] if status else read_csv(Path("set/cases.csv")), "".join(capsys.readouterr())

    return run


def column(rows, name):
    return [row[name].removesuffix(".nii.gz") for row in rows]


def splits(rows):
    return {row["patient"]: row["split"] for row in rows}


@pytest.mark.parametrize(
    ("person", "names"),
    [
        ("sub-01", "sub-01_ses-1 sub-01_ses-preop_run-2"),
        ("BraTS-GLI-00011", "BraTS-GLI-00011-100"),
        ("BraTS-MEN-RT-0011", "BraTS-MEN-RT-0011-2"),
        ("P01", "P01_visit2 P01-V2 P01_tp_3 P01_followup_2 P01_preRT P01_2019-03-01 P01_scan2"),
        ("anna", "anna_baseline anna_visit_2 timepoint1_anna"),
        ("MS_001", "MS_baseline_001 MS_followup_001"),
        ("UCSF-PDGM-0391", "UCSF-PDGM-0391_FU016d"),
    ],
)
def test_visits_of_one_person(person, names):
    assert {person_of(name) for name in names.split()} == {person}


def test_other_names_stay_whole():
    names = ["case_0001", "BraTS2021_00002", "brain_scan_01", "TCGA_CS_4941", "ID_20190301", "P1_2"]
    assert [person_of(name) for name in names] == names


def test_folders_that_name_no_person():
    paths = ["P01/baseline", "P01/2019/anat", "P01/MR1", "followup/P01", "site2/P01/visit 2"]
    assert {person_at(path.split("/")) for path in paths} == {"P01"}


def test_visits_share_an_id_and_a_split(manifest):
    files = " ".join(f"{p}/visit{v}/{s}" for p in "abc" for v in "12" for s in ("flair", "seg"))
    rows, _ = manifest(files, "--test", 1, "--validation", 1)
    assert column(rows, "patient") == list("aabbcc")
    assert column(rows, "split")[::2] == column(rows, "split")[1::2]
    assert sorted(splits(rows).values()) == ["test", "train", "validation"]
    assert "--validation must" in manifest("", "--test", 2, "--validation", 2, status=2)[1]


def test_possible_visits_are_asked_about_and_kept_private(manifest):
    files = "P1_1_t1 P1_1_seg P1_2_t1 P1_2_seg P1_3_t1 P2_1_t1"
    rows, text = manifest(files, PUBLIC)
    assert splits(rows) == {"P1_1": "train", "P1_2": "train", "P2_1": "public"}
    assert "Are P1_1 and P1_2 one person?" in text
    rows, text = manifest("", "--patient", r"(P\d)_")
    assert column(rows, "patient") == ["P1", "P1"] and "one person?" not in text


@pytest.mark.parametrize("mask", ["c_seg", "C", "c.seg.nrrd", "c_0000"])
def test_a_mask_of_nearly_the_right_name_is_paired(manifest, mask):
    files = f"imagesTr/c_0000 imagesTr/c_0001 labelsTr/{mask}"
    rows, _ = manifest(files, PUBLIC, channel_names={"0": "T1", "1": "T2"})
    assert splits(rows) == {"c": "train"} and column(rows, "mask") == [f"labelsTr/{mask}"]


@pytest.mark.parametrize(
    "mask", ["labelsTr/typo", "labelsTr/case_2.mgz", "labelsTr/case_2.nii.gz.part", "gt/Case02_new"]
)
def test_a_misnamed_nnunet_mask_keeps_its_case_private(manifest, mask):
    files = "imagesTr/case_1_0000 labelsTr/case_1 imagesTr/case_2_0000 imagesTs/case_3_0000"
    rows, text = manifest(f"{files} {mask}", PUBLIC, name="any")
    assert splits(rows) == {"case_1": "train", "case_3": "public"}
    assert f"case_2, which has no mask, and is not made public because {mask}" in text


@pytest.mark.parametrize(
    "mask", ["b/reader2_Segm", "b/bb_seg", "b/old/x.zip", "b/b_flair_seg", "outlines/b", "b/a_seg"]
)
def test_a_misnamed_mask_beside_scans_keeps_its_case_private(manifest, mask):
    rows, text = manifest(f"a/a_flair a/a_seg b/b_flair c/c_flair c/c_flair.json {mask}", PUBLIC)
    assert splits(rows) == {"a": "train", "c": "public"} and mask in text


def test_a_mask_that_points_to_nobody_keeps_everybody_private(manifest):
    rows, text = manifest("a_t1 a_seg b_t1 c_t1 masks/unknown_seg", PUBLIC)
    assert splits(rows) == {"a": "train"} and text.count("unknown_seg.nii.gz may be its mask") == 2


def test_two_candidates_are_not_guessed(manifest):
    files = "a/a_t1 a/a_seg a/a_t1_Eq_1 b/b_t1 b/b_t1w b/b_seg c/c_t1 c/c_mask"
    rows, text = manifest(files)
    assert column(rows, "image_t1") == ["a/a_t1"]
    assert all(words in text for words in ("a_t1_Eq_1", "2 candidates for t1", "c_mask"))
    rows, _ = manifest("", "--sequence", "t1=_eq_1", "--sequence", "T1=b_t1", "--mask", "_mask")
    assert column(rows, "image_t1") == ["a/a_t1_Eq_1", "b/b_t1", "c/c_t1"]
    assert column(rows, "mask") == ["a/a_seg", "b/b_seg", "c/c_mask"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--sequence t1", "NAME=PATTERN"),
        ("--sequence t1=typo", "matches 'typo'"),
        ("--patient (", "no valid regex"),
        ("--patient zz", "matches no path"),
        ("--channels t2", "no t2 file"),
    ],
)
def test_faulty_options(manifest, options, cause):
    assert cause in manifest("a_t1 a_seg", *options.split(), status=2)[1]


def test_links_are_followed_and_keep_their_names(manifest):
    manifest("a/a_t1 a/a_seg ../old/b_t1.nii ../old/b_seg.nii")
    Path("set/b").symlink_to("../old")
    Path("set/c").symlink_to("../gone")
    rows, text = manifest("")
    assert column(rows, "mask") == ["a/a_seg", "b/b_seg.nii"] and "c, a link that" in text


def test_brats_radiotherapy(manifest):
    names = ["BraTS-MEN-RT-0011-1", "BraTS-MEN-RT-0011-2", "BraTS-MEN-RT-0012-1"]
    rows, _ = manifest(" ".join(f"{n}/{n}_{end}" for n in names for end in ("t1c", "gtv")))
    assert column(rows, "patient") == [name[:-2] for name in names]
    assert column(rows, "mask") == [f"{name}/{name}_gtv" for name in names]


def test_bids(manifest):
    visits = [("sub-1", "ses-a"), ("sub-1", "ses-b"), ("sub-2", "ses-a")]
    stems = [f"{subject}/{session}/anat/{subject}_{session}" for subject, session in visits]
    masks = [f"derivatives/labels/{stem}_label-lesion_mask" for stem in stems]
    files = [f"{stem}_{end}" for stem in stems for end in ("T1w", "ce-gad_T1w", "FLAIR")]
    files += [f"derivatives/prep/{stems[0]}_desc-{end}" for end in ("brain_mask", "preproc_T1w")]
    rows, text = manifest(" ".join(files + masks))
    assert column(rows, "patient") == ["sub-1", "sub-1", "sub-2"] and column(rows, "mask") == masks
    assert column(rows, "image_t1") == [f"{stem}_T1w" for stem in stems]
    assert column(rows, "image_t1ce") == [f"{stem}_ce-gad_T1w" for stem in stems]
    assert "desc-brain_mask" in text and "desc-preproc_T1w" in text


def test_the_pairs_that_dataset_json_lists(manifest):
    pairs = [{"image": f"./i/img{n}.nii.gz", "label": f".\\l\\out{n}.nii.gz"} for n in range(4)]
    rows, text = manifest("i/img0 l/out0 i/img1 l/out1 i/img2", PUBLIC, training=pairs)
    assert column(rows, "image") == ["i/img0", "i/img1"]
    assert column(rows, "mask") == ["l/out0", "l/out1"]
    assert "lacks the mask l/out2" in text and "i/img3.nii.gz, which is missing" in text


def test_the_first_nnunet_lists_cases_without_their_channel_numbers(manifest):
    pairs = [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/x.nii.gz"}]
    rows, _ = manifest("imagesTr/a_0000 labelsTr/x", training=pairs)
    assert column(rows, "image_flair") + column(rows, "mask") == ["imagesTr/a_0000", "labelsTr/x"]


def test_a_cases_own_number_is_no_channel(manifest):
    files = "imagesTr/c_0001 labelsTr/c_0001 imagesTr/c_0002 labelsTr/c_0002 imagesTs/c_0000"
    rows, _ = manifest(files, PUBLIC, name="any")
    assert splits(rows) == {"c_0001": "train", "c_0002": "train", "c_0000": "public"}


def test_regions_the_ignore_label_and_the_encoding_are_named(manifest):
    labels = {"whole": [1, 2], "core": 2, "ignore": 3}
    _, text = manifest("imagesTr/a_0000 labelsTr/a", labels=labels)
    assert "regions: {whole: [1, 2], core: [2]}" in text and "ignore: 3" in text
    Path("set/dataset.json").write_text('{"name": "Orléans"}', "cp1252")
    assert "Save it as UTF-8" in manifest("", status=2)[1]


def nnunet(names):
    return " ".join(f"imagesTr/{name}_0000 labelsTr/{name}" for name in names)


@pytest.mark.parametrize("form", ["{}_frame{:02}", "{}-phase{}", "{}frame{:03}", "{}/frame{:02}"])
def test_the_frames_of_a_cine_are_one_patient(manifest, form):
    people = ["patient001", "patient002"]
    names = [form.format(person, frame) for person in people for frame in range(1, 9)]
    rows, _ = manifest(nnunet(names), "--test", 1, name="any")
    assert column(rows, "patient") == [person for person in people for _ in range(8)]
    assert len({(row["patient"], row["split"]) for row in rows}) == 2
    assert {person_of(f"P1_{end}") for end in ("ED", "es", "end_systole", "ph3")} == {"P1"}


@pytest.mark.parametrize(
    ("form", "is_asked"),
    [
        *((form, True) for form in ("P01_{:02}", "heart3_t{}", "MS0012_img{:03}", "P01/im{}")),
        *((form, False) for form in ("site1_{:02}", "BraTS2021_{:05}", "H001_patient{}", "P{}")),
    ],
)
def test_many_files_of_one_person_are_asked_about(manifest, form, is_asked):
    _, text = manifest(nnunet(map(form.format, range(1, 21))), name="any")
    assert ("one person?" in text) == is_asked


def test_bids_sourcedata_is_no_part_of_the_data_set(manifest):
    files = [f"sub-{n}/anat/sub-{n}_FLAIR" for n in "123"] + ["sub-1/anat/sub-1_mask"]
    files += [f"sourcedata/sub-{n}/anat/sub-{n}_FLAIR" for n in ("1", "2", "K4711")]
    files += ["sourcedata/sub-3/anat/sub-3_mask"]
    rows, text = manifest(" ".join(files), PUBLIC)
    assert splits(rows) == {"sub-1": "train", "sub-2": "public"}
    assert "sourcedata" not in str(rows) and "3 scan(s)" in text


@pytest.mark.parametrize(
    ("pipeline", "name", "table", "is_mask"),
    [
        ("fmriprep-23.1", "dseg", "", False),
        ("own", "dseg", "index\tname\n1\tGray Matter\n", False),
        ("own", "atlas-AAL_dseg", "", False),
        ("own", "dseg", "index\tname\n1\toedema\n", True),
        ("own", "dseg", "", True),
        ("fmriprep", "desc-lesion_dseg", "index\tname\n1\tGM\n", True),
    ],
)
def test_a_map_of_tissues_is_a_mask_only_on_request(manifest, pipeline, name, table, is_mask):
    mask = f"derivatives/{pipeline}/sub-1/anat/sub-1_{name}.nii.gz"
    if table:
        Path(f"set/derivatives/{pipeline}").mkdir(parents=True)
        Path(f"set/derivatives/{pipeline}/dseg.tsv").write_text(table)
    rows, _ = manifest(f"sub-1/anat/sub-1_FLAIR {mask}", status=0 if is_mask else 2)
    assert [row["mask"] for row in rows or manifest("", "--mask", "dseg")[0]] == [mask]


def test_cine_words_neither_split_a_person_nor_join_several():
    assert person_of("P01_ED_sax_20200101") == person_of("P01_ES_sax_20210101") == "P01_sax"
    assert [person_of(name) for name in ("H1-PH-017", "H1-PH-018")] == ["H1-PH-017", "H1-PH-018"]
