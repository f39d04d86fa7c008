import numpy as np
import pytest
from PIL import Image

import semidet
from tests.data.samples import (
    BOX,
    make_scene,
    make_scenes,
    save_image,
    write_coco,
    write_labeled_images,
    write_scenes,
)


def test_summary_counts_the_data_that_training_would_use(tmp_path):
    labels = {
        "a.png": [("cat", BOX), ("dog", BOX)],
        "b.png": [("cat", (90, 0, 99, 9))],
        "c.png": [],
        "d.png": [("cat", BOX)],
    }
    write_scenes(tmp_path / "set" / "images", labels)
    val = write_labeled_images(tmp_path / "val", make_scenes([3, 4]))
    for seed in (4, 5, 6):
        save_image(tmp_path / "pool" / f"{seed}.jpg", make_scene(seed))
    summary = semidet.check(
        write_coco(tmp_path / "set", labels), tmp_path / "pool", val, empty_images="negative", device="cpu"
    )
    assert summary == {
        "read": {"images": 4, "boxes": 4, "classes": {"cat": 3, "dog": 1}},
        "labeled": {"images": 3, "boxes": 3, "classes": {"cat": 2, "dog": 1}},
        "val": {"images": 2, "boxes": 2, "classes": {"cat": 2, "dog": 0}},
        "unlabeled": {"images": 2},
        "leaks": 2,
        "neighbors": 0,
        "resolution": {
            "model": "compact",
            "image_size": [224, 160],
            "tile_size": "none",
            "tile_overlap": 0.2,
        },
        "repairs": {"boxes clipped to their image": 1},
        "outcomes": {
            "images": {
                "total": 9,
                "train": 3,
                "validation": 2,
                "test": 0,
                "unlabeled": 2,
                "skipped": {"shows a validation image": 2},
            },
            "other_files": {"total": 2, "read": 2, "skipped": {}},
        },
    }
    assert [line.split(" is a copy of ")[0] for line in summary.left_out.read_text().splitlines()] == [
        str(tmp_path / "set" / "images" / "d.png"),
        str(tmp_path / "pool" / "4.jpg"),
    ]
    text = " ".join(str(summary).split())
    assert "3 / 3 2 / 2 2 / 2 cat" in text
    assert "6 8 30 30 30 box width" in text
    assert "Too rare to learn, with under 3 training boxes: 'cat' (2), 'dog' (1)" in text
    assert "Too rare to score, with under 3 validation boxes: 'cat' (2), 'dog' (0)" in text


def test_contact_sheet_shows_boxes_and_leaves_the_dataset_unchanged(tmp_path):
    labels_path = write_labeled_images(tmp_path, {"a.png": np.full((64, 96, 3), 128, np.uint8)})
    before = sorted(tmp_path.rglob("*"))
    with Image.open(semidet.check(labels_path).sheet) as sheet:
        rows, columns = np.nonzero(np.ptp(np.array(sheet), axis=2))
    # The box ends at (40, 50) of 96 pixels, which are drawn as 320 after a margin of 6.
    assert (columns.max(), rows.max()) == pytest.approx((139, 173), abs=2)
    assert sorted(tmp_path.rglob("*")) == before


def test_out_is_reusable_but_other_files_are_protected(tmp_path):
    labels_path = write_labeled_images(tmp_path, make_scenes([0]))
    for _ in range(2):
        assert semidet.check(labels_path, out=tmp_path / "check").sheet == tmp_path / "check" / "samples.png"
    with pytest.raises(semidet.UserError, match="is in use"):
        semidet.check(labels_path, out=tmp_path / "images")


def test_class_names_are_escaped(tmp_path):
    write_scenes(tmp_path, ["a.png"])
    name = "\x1b[2J[red]\n猫"
    summary = semidet.check(write_coco(tmp_path, {"a.png": [(name, BOX)]}))
    assert summary["read"]["classes"] == {name: 1}
    assert "\\x1b[2J[red]\\n猫" in str(summary)
    assert "\x1b" not in str(summary)
