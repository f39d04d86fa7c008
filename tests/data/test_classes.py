import numpy as np
import pytest

import semidet
from semidet.config.parsing import parse_overrides, validate_settings
from semidet.data import DataSettings, compute_fingerprints, load_validation_records
from semidet.data.dedup.box_layout import have_matching_boxes
from semidet.data.lineage.perceptual_hash import compute_perceptual_hashes
from semidet.errors import UserError
from semidet.evaluation import evaluate_detections
from semidet.structures.detections import Detections
from semidet.structures.records import Classes, ClassMapping
from tests.data.annotations.test_merging import OTHER_BOX, write_source
from tests.data.samples import (
    BOX,
    get_labels_by_file_name,
    make_coco_document,
    prepare_data,
    write_file,
    write_voc,
)

LABELS = {
    "1.png": [("van", BOX), ("DontCare", OTHER_BOX)],
    "2.png": [("car", BOX), ("person", OTHER_BOX)],
}
SETTINGS = {"class_map": {"car": "van", "person": "pedestrian"}, "ignore_classes": ["DontCare"]}


def test_classes_are_renamed_merged_and_ignored(tmp_path):
    val = write_source(tmp_path / "val", {"3.png": [("DontCare", OTHER_BOX), ("car", BOX)]}, write_voc)
    summary = semidet.check(write_source(tmp_path / "train", LABELS), val=val, **SETTINGS)
    data = summary.data
    assert data.labeled.classes == data.val.classes == Classes(("van", "pedestrian"), (4, 3))
    assert get_labels_by_file_name(data.labeled)["2.png"] == [("van", BOX), ("pedestrian", OTHER_BOX)]
    for records in (data.labeled, data.val):
        assert records.labels[records.crowd].tolist() == [1, 2]
        assert (records.boxes[records.crowd] == OTHER_BOX).all()
    assert summary["read"] == {"images": 2, "boxes": 3, "classes": {"van": 2, "pedestrian": 1}}
    assert summary["repairs"] == {"boxes of ignored classes read as ignore regions": 1}
    assert data.labeled.object_counts.tolist() == [1, 2]


@pytest.mark.parametrize("label", [1, 2])
def test_detection_of_any_class_in_an_ignore_region_is_no_false_positive(tmp_path, label):
    classes = Classes(("van", "pedestrian"), (1, 2), ClassMapping(SETTINGS["class_map"], ("DontCare",)))
    records = load_validation_records(write_source(tmp_path, LABELS), classes=classes)

    def compute_ap(extra_box):
        first = Detections(
            np.array([extra_box, BOX], float), np.array([1, 0.5]), np.array([label, 1]), classes
        )
        second = Detections(np.array([BOX, OTHER_BOX], float), np.full(2, 0.5), np.array([1, 2]), classes)
        return evaluate_detections(records, [first, second]).scores["AP"]

    assert compute_ap((60, 10, 70, 20)) == pytest.approx(1)
    assert compute_ap((60, 40, 70, 50)) < 0.9


def test_names_that_no_class_has_are_reported(tmp_path):
    labels = write_source(tmp_path, LABELS)
    notes = prepare_data(labels, class_map={"lorry": "van"}, ignore_classes="DontCar").split_notes
    assert "class_map names classes that `labeled` lacks: 'lorry'. Check the spelling." in notes
    assert "ignore_classes names classes that `labeled` lacks: 'DontCar'. Check the spelling." in notes
    with pytest.raises(UserError, match="has the class 'DontCare', and ignore_classes has 'dontcare'"):
        prepare_data(labels, ignore_classes="dontcare")
    with pytest.raises(UserError, match="no object outside ignore_classes"):
        prepare_data(labels, ignore_classes=["DontCare", "van", "car", "person"])


def test_class_names_stay_text_on_the_command_line():
    overrides = parse_overrides(["class_map={007: no, é: 1.50}", "ignore_classes=010"])
    mapping = validate_settings(DataSettings, overrides).class_mapping
    assert mapping == ClassMapping({"007": "no", "é": "1.50"}, ("010",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["class_map={a: b, b: c}"], "maps 'a' to 'b', and that to 'c'"),
        (["class_map={a: b}", "ignore_classes=a"], "'a' is in both"),
        (["class_map=a:b"], "a space after each colon"),
        (["class_map={a:b}"], "a space after each colon"),
        (["class_map=a:b", "class_map=c:d"], "given twice"),
    ],
)
def test_ambiguous_mapping_is_rejected(arguments, message):
    with pytest.raises(UserError, match=message):
        validate_settings(DataSettings, parse_overrides(arguments))


@pytest.mark.parametrize("has_categories", [False, True])
def test_results_file_is_mapped_like_its_ground_truth(tmp_path, has_categories):
    labels = write_source(tmp_path, LABELS)
    # The van and the car are confused, and the region that is ignored has a false positive.
    document = make_coco_document(
        {
            "1.png": [("person", OTHER_BOX), ("DontCare", (0, 0, 9, 9)), ("car", BOX)],
            "2.png": [("van", BOX), ("person", OTHER_BOX)],
        }
    )
    results = [annotation | {"score": 1 / annotation["id"]} for annotation in document["annotations"]]
    path = write_file(
        tmp_path / "out.json", document | {"annotations": results} if has_categories else results
    )
    assert semidet.evaluate(labels, detections=path)["AP"] < 0.5
    scores = semidet.evaluate(labels, detections=path, **SETTINGS)
    assert scores["per_class"] == pytest.approx({"van": 1, "pedestrian": 1})


def test_copies_of_an_ignore_region_affect_neither_hash_nor_layout(tmp_path):
    labels = write_source(tmp_path, LABELS | {"3.png": [("van", (0, 0, 9, 9)), ("DontCare", OTHER_BOX)]})
    plain, ignoring = (prepare_data(labels, ignore_classes=names).labeled for names in ([], ["DontCare"]))
    hashes = [compute_perceptual_hashes(compute_fingerprints(records)[0]) for records in (plain, ignoring)]
    assert hashes[0].tobytes() == hashes[1].tobytes()
    assert have_matching_boxes(ignoring, np.array([[0, 2, 0]]), 0.5).tolist() == [False]


def test_explicit_setting_takes_a_class_from_the_inherited_one():
    saved = ClassMapping({"van": "car", "bus": "car"}, ("DontCare", "Misc"))
    mapping = DataSettings(ignore_classes="van").inherit_class_mapping(saved).class_mapping
    assert mapping == ClassMapping({"bus": "car"}, ("van",))
    mapping = DataSettings(class_map={"Misc": "car"}).inherit_class_mapping(saved).class_mapping
    assert mapping == ClassMapping({"Misc": "car"}, ("DontCare",))
