"""The pictures and the page on which masks are reviewed."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from medpriv.volumes.geometry import Grid
from medpriv.volumes.pictures import COLOURS, clearest_channel
from medpriv.volumes.sheets import ACROSS, PLANE, SLICE, sheet
from tests.helpers import write_rows
from tests.labelling.support import label, save, scan


def outline_in(picture, tolerance=0):
    colour = ImageColor.getrgb(COLOURS[0])
    return np.abs(np.asarray(picture.convert("RGB"), int) - colour).max(2) <= tolerance


def pictures():
    found = re.findall(r'base64,([^"]+)"', Path("out/review.html").read_text())
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in found]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_patients_right_front_and_top_are_drawn_left_and_up(sign):
    labels = np.zeros((20, 20, 20), "u1")
    labels[14:18, 14:18, 14:18] = 1
    stored = labels[::sign].transpose(2, 0, 1)
    grid = Grid(stored.shape, np.diag([sign, 1, 1, 1])[:, [2, 0, 1, 3]])
    drawn = outline_in(sheet(stored.astype("f4"), stored, grid, [[1]], "t1"))
    for plane in np.split(drawn[:PLANE], 3, axis=1):
        assert np.argwhere(plane).mean(0) == pytest.approx([0.2 * PLANE] * 2, abs=3)


def test_the_strip_shows_what_lies_past_the_mask_and_a_single_slice_has_none():
    values, labels = np.zeros((2, 20, 20, 30), "u1")
    values[6:14, 6:14, 8:22], labels[6:14, 6:14, 12:18] = 1, 1
    picture = sheet(values, labels, Grid(values.shape, np.diag([1, 1, 4, 1])), [[1]], "t1")
    corners = [(SLICE * (at % ACROSS), PLANE + SLICE * (at // ACROSS)) for at in range(12)]
    tiles = [picture.crop((x, y, x + SLICE, y + SLICE)) for x, y in corners]
    assert all(tile.getpixel((SLICE // 2,) * 2) == (255,) * 3 for tile in tiles)
    assert [outline_in(tile).any() for tile in tiles] == [False] * 3 + [True] * 6 + [False] * 3
    one = values[:, 8:9]
    assert sheet(one, one, Grid(one.shape, np.eye(4)), [[1]], "t1").size == (2 * PLANE,) * 2


def test_only_a_sequence_that_the_model_read_is_shown():
    labels = np.arange(100) < 10
    values = np.random.default_rng(0).normal(size=(100, 3)) + labels[:, None] * [9, 3, 0]
    assert [clearest_channel(values, labels, read) for read in ([0, 1, 2], [1, 2], [2])] == [
        0,
        1,
        2,
    ]


def test_the_page_draws_the_mask_that_is_on_disk(model):
    mask = scan("monday/a.nii.gz")
    assert label("monday", "--overlays") == 0

    def sides():
        both = pictures()[-1], Image.open("out/a.png")
        return {
            np.argwhere(outline_in(p, 40)[:PLANE, :PLANE])[:, 1].mean() < PLANE / 2 for p in both
        }

    assert sides() == {True}
    save("out/a.nii.gz", mask[::-1])
    scan("tuesday/b.nii.gz")
    assert label("tuesday") == 0 and len(pictures()) == 2 and sides() == {False}
    save("out/a.nii.gz", mask)
    scan("monday/a.nii.gz", side=6)  # The mask's own scan is gone, so nothing true can be drawn.
    assert label("tuesday") == 0 and len(pictures()) == 1 and not Path("out/a.png").exists()


@pytest.mark.slow
def test_a_browser_shows_the_worst_first_and_text_as_text(model, page):
    hostile = "<img src=x onerror=document.title=1>"
    for name, side, width in (("small", 3, 24), (hostile, 8, 24), ("wide", 4, 48), ("mid", 5, 24)):
        scan(f"{name}.nii.gz", side, width)
    names = ("small", hostile, "wide", "mid", "missing")
    rows = [{"patient": hostile, "image": f"{name}.nii.gz"} for name in names]
    assert label(write_rows(Path("list.csv"), rows), "--overlays") == 2
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto(address := Path("out/review.html").absolute().as_uri())
    order = ("missing", "wide", hostile, "mid", "small")
    assert page.locator("h2").all_inner_texts() == [
        f"{place}. {name}.nii.gz" for place, name in enumerate(order, 1)
    ]
    assert "0.256 ml" in page.locator("#scan3").inner_text()
    page.click("summary")
    page.click("text=small.nii.gz")
    assert page.url.endswith("#scan5")
    widths = page.evaluate("[...document.images].map(each => each.naturalWidth)")
    assert widths == [3 * PLANE] * 4
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [url for url in asked if not url.startswith("data:")] == [address]
