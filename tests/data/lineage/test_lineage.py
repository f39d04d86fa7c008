import base64
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from semidet import UserError
from semidet.data import compute_fingerprints, load_validation_records
from semidet.data.dedup.leaks import audit_leaks
from semidet.data.lineage import lineage, perceptual_hash
from semidet.data.lineage.lineage import Lineage
from tests.data.samples import (
    BOX,
    add_square,
    make_scene,
    make_scenes,
    save_image,
    write_coco,
    write_labeled_images,
)

SIZE = (640, 480)


def load_records(directory, images, boxes=None):
    return load_validation_records(write_labeled_images(directory, images, boxes))


def load_fixed_camera_frames(directory, positions, side=8, size=SIZE, suffix="png"):
    """Return one frame for each of `positions`, with a small object on a constant background."""
    frames = {f"{x}-{y}.{suffix}": add_square(make_scene(0, size), x, y, side) for x, y in positions}
    boxes = {name: (x, y, x + side, y + side) for name, (x, y) in zip(frames, positions, strict=True)}
    return load_records(directory, frames, boxes)


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image,
        lambda image: cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
        lambda image: cv2.resize(image, (700, 700)),
        lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY),
        np.fliplr,
        np.rot90,
        lambda image: cv2.convertScaleAbs(image, alpha=0.75),
        lambda image: cv2.convertScaleAbs(image, alpha=0.8, beta=40),
        lambda image: np.fliplr(255 * (image / 255) ** 1.3).astype(np.uint8),
    ],
)
@pytest.mark.parametrize("min_prefiltered_hashes", [128, 1], ids=["exact", "prefilter"])
def test_copy_matches_regardless_of_name_and_labels(tmp_path, monkeypatch, transform, min_prefiltered_hashes):
    monkeypatch.setattr(perceptual_hash, "_MIN_PREFILTERED_HASHES", min_prefiltered_hashes)
    images = {f"{seed}.png": add_square(make_scene(seed, (320, 240)), 50 * seed, 60, 14) for seed in range(5)}
    boxes = {f"{seed}.png": (50 * seed, 60, 50 * seed + 14, 74) for seed in range(5)}
    references = load_records(tmp_path / "a", dict(list(images.items())[:3]), boxes)
    trained_lineage = Lineage.from_records(references)
    copies = load_records(
        tmp_path / "b", {f"copy {name}.jpg": transform(image) for name, image in images.items()}
    )
    assert trained_lineage.find_images(copies) == {0: (), 1: (), 2: ()}
    leak_audit = audit_leaks(compute_fingerprints(copies)[0], compute_fingerprints(references)[0])
    assert leak_audit.matches.tolist() == [0, 1, 2, -1, -1]


@pytest.mark.parametrize("color", [(200, 70, 70), (119, 119, 119)], ids=["equal luma", "low contrast"])
def test_lineage_and_leak_audit_agree_on_frames_with_a_barely_visible_object(tmp_path, color):
    background = make_scene(0, (320, 240))[..., :1].repeat(3, 2) // 32 + 105

    def read_frames(directory, positions, suffix):
        frames = {f"{x}.{suffix}": add_square(background, x, 100, 14, color) for x in positions}
        return load_records(
            tmp_path / directory, frames, {f"{x}.{suffix}": (x, 100, x + 14, 114) for x in positions}
        )

    labeled, val = read_frames("a", [40, 100], "png"), read_frames("b", [70, 100, 240], "jpg")
    assert list(Lineage.from_records(labeled).find_images(val)) == [1]
    assert audit_leaks(compute_fingerprints(val)[0], compute_fingerprints(labeled)[0]).matches.tolist() == [
        -1,
        1,
        -1,
    ]


def test_version_1_lineage_is_migrated_and_finds_darkened_copies(tmp_path):
    table = Lineage.from_records(load_records(tmp_path / "a", make_scenes(range(2)))).sources[0].table
    rows = table[list(perceptual_hash.PERCEPTUAL_HASH_V1_DTYPE.names)].astype(
        perceptual_hash.PERCEPTUAL_HASH_V1_DTYPE
    )
    source = {"through": [], "sketches": base64.b64encode(rows.tobytes()).decode(), "cleared": ""}
    migrated = Lineage.from_json({"sources": [source], "outside": []})
    copies = load_records(
        tmp_path / "b", {f"{seed}.jpg": cv2.convertScaleAbs(make_scene(seed), alpha=0.8) for seed in range(3)}
    )
    assert list(migrated.find_images(copies)) == [0, 1]
    assert Lineage.from_json(migrated.to_json()) == migrated
    with pytest.raises(ValueError, match="upgrade semidet"):
        Lineage.from_json(migrated.to_json() | {"version": 3})


@pytest.mark.parametrize("max_candidates", [256, 2])
def test_other_frames_of_fixed_camera_do_not_match(tmp_path, monkeypatch, max_candidates):
    monkeypatch.setattr(perceptual_hash, "_MAX_VERIFIED_CANDIDATES", max_candidates)
    trained_lineage = Lineage.from_records(
        load_fixed_camera_frames(tmp_path / "a", [(x, 100) for x in range(40, 600, 80)])
    )
    frames = load_fixed_camera_frames(
        tmp_path / "b", [(60, 100), (200, 100), (206, 104), (300, 400)], suffix="jpg"
    )
    assert list(trained_lineage.find_images(frames)) == [1]


def test_frame_with_object_does_not_match_empty_background(tmp_path):
    def load_frames(directory, empty_name, x):
        save_image(directory / "images" / empty_name, make_scene(0, SIZE))
        save_image(directory / "images" / "cat.png", add_square(make_scene(0, SIZE), x, 50))
        return load_validation_records(
            write_coco(directory, {empty_name: [], "cat.png": [("cat", (x, 50, x + 8, 58))]})
        )

    trained_lineage = Lineage.from_records(load_frames(tmp_path / "a", "empty.png", 50))
    assert list(trained_lineage.find_images(load_frames(tmp_path / "b", "empty.jpg", 300))) == [0]


def test_validation_images_of_the_run_match_only_if_duplicates(tmp_path):
    static_scene = add_square(make_scene(0, SIZE), *BOX[:2], 30)
    labeled = load_records(tmp_path / "a", {"a.png": static_scene})
    val = load_records(
        tmp_path / "b", {"new object.png": add_square(static_scene, 400, 300, 7), "copy.jpg": static_scene}
    )
    assert list(Lineage.from_records(labeled).find_images(val)) == [0, 1]
    inherited = Lineage().inherit(Lineage.from_records(labeled, val), "a")
    assert list(Lineage.from_json(inherited.to_json()).find_images(val)) == [1]


def test_inherited_images_are_stored_once_with_their_ancestors(tmp_path):
    records = load_records(tmp_path, make_scenes(range(5)))
    first = Lineage.from_records(records[:2]).with_external_sources("resnet")
    second = Lineage.from_records(records[1:3]).inherit(first, "first")
    third = Lineage.from_records(records[3:4]).inherit(second, "second").inherit(first, "first")
    assert third.find_images(records) == {0: ("second", "first"), 1: ("second",), 2: ("second",), 3: ()}
    assert (len(third), third.external_sources) == (4, ("resnet",))
    assert Lineage.from_json(json.loads(json.dumps(third.to_json()))) == third


def test_model_made_labels_propagate_the_lineage_of_their_model(tmp_path):
    records = load_records(tmp_path, make_scenes(range(4)))
    labeler_lineage = Lineage().inherit(Lineage.from_records(records[:1]), "maker")
    model_labeled = records.with_provenance(["", "m", "lost", ""], {"m": labeler_lineage.to_json()})
    student = Lineage.from_records(model_labeled[1:3])
    assert student.find_images(records) == {0: ("model-labelled labels", "maker"), 1: (), 2: ()}
    assert student.external_sources == ("model-labelled labels",)
    assert Lineage().get_exclusion_mask(compute_fingerprints(model_labeled)[0]).tolist() == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "value",
    [
        7,
        {},
        {"sources": [7]},
        {"sources": [{"through": [], "sketches": "AAAA", "cleared": ""}], "outside": []},
    ],
)
def test_corrupt_lineage_in_labels_is_rejected(tmp_path, value):
    with pytest.raises(UserError, match=r"scene0\.png is corrupt"):
        Lineage.from_records(load_records(tmp_path, make_scenes([0])).with_provenance(["m"], {"m": value}))


def test_lineage_is_compact_and_contains_no_file_names(tmp_path):
    value = Lineage.from_records(load_records(tmp_path, make_scenes(range(10)))).to_json()
    bytes_per_image = len(value["sources"][0]["sketches"]) / 10
    assert bytes_per_image == 160
    assert bytes_per_image * lineage.MAX_IMAGES < 100e6  # the limit of a safetensors header
    assert b"scene" not in json.dumps(value).encode() + base64.b64decode(value["sources"][0]["sketches"])


def test_hashes_of_merely_similar_images_are_uncorrelated(tmp_path):
    """This prevents reconstruction of an image by hill climbing from an approximation."""
    blends = {
        f"{seed}.png": cv2.addWeighted(make_scene(seed), 0.6, make_scene(seed + 50), 0.4, 0)
        for seed in range(20)
    }
    references, blended = (
        perceptual_hash._unpack_phases(
            perceptual_hash.compute_perceptual_hashes(
                compute_fingerprints(load_records(tmp_path / name, images))[0]
            )["whole"]
        )
        for name, images in (("a", make_scenes(range(20))), ("b", blends))
    )
    assert abs((references * blended).sum(1).mean() / 64) < 0.06


def test_oversized_lineage_and_missing_images_are_rejected(tmp_path, monkeypatch):
    records = load_records(tmp_path, make_scenes(range(3)))
    with pytest.raises(UserError, match="can't be read"):
        Lineage.from_records(replace(records, packed_paths=np.char.add(records.packed_paths, b".gone")))
    monkeypatch.setattr(lineage, "MAX_IMAGES", 2)
    with pytest.raises(UserError, match="3 labeled images"):
        Lineage.from_records(records[:2]).inherit(Lineage.from_records(records[2:]), "a")
