from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from semidet import UserError
from semidet.augment import View, ViewPair, Views
from semidet.data import Records, compute_fingerprints, load_image
from semidet.data.io import image_stream
from semidet.deploy import SavedModel
from semidet.inference.pseudo_boxes import batch_pseudo_boxes
from semidet.modeling import build_adapter
from semidet.modeling.families import FAMILIES
from semidet.semisup.box_voting import apply_nms_and_box_voting
from semidet.semisup.pseudo_labeler import PseudoLabeler
from semidet.structures.records import Classes
from semidet.teachers import store
from semidet.teachers.ensemble import DEFAULT_MIN_OBJECTNESS, CachedTeacher, TeacherEnsemble
from semidet.utils.device import select_device
from tests.data.samples import make_scene, save_image
from tests.modeling.support import build_family_detector, make_family_spec

CPU = select_device("cpu", "float32")


def make_classes(names):
    return Classes(tuple(names), tuple(range(len(names))))


def make_teacher(class_names="abc", family="faster_rcnn", **overrides):
    overrides["num_classes"] = len(class_names)
    detector = build_family_detector(family, **overrides).eval()
    if family in ("retinanet", "fcos"):  # their initial prior probability suppresses every detection
        torch.nn.init.zeros_(detector.head.classification_head.cls_logits.bias)
    for layer in build_adapter(detector).class_layers if family == "ssd" else ():
        torch.nn.init.zeros_(layer.bias)
    return SavedModel(detector, make_family_spec(family, **overrides), make_classes(class_names))


def label_images(teachers, records, class_names, directory, min_objectness=DEFAULT_MIN_OBJECTNESS, **ranks):
    ensemble = TeacherEnsemble(teachers, make_classes(class_names), CPU, min_objectness)
    return ensemble.label_images(records, directory, **ranks)


def load_batch(labels, paths):
    return batch_pseudo_boxes([labels.load_pseudo_boxes(path) for path in paths])


@pytest.fixture
def records(tmp_path, monkeypatch):
    """Five images of mixed sizes, in three shards."""
    monkeypatch.setattr(store, "IMAGES_PER_SHARD", 2)
    sizes = [(192, 128), (64, 96), (96, 64), (192, 128), (100, 100)]
    paths = [
        save_image(tmp_path / f"{9 - index}.png", make_scene(index, size)) for index, size in enumerate(sizes)
    ]
    return compute_fingerprints(Records.from_paths(list(map(str, paths))))[0].records


@pytest.fixture
def loaded_paths(monkeypatch):
    """The paths of the images that any teacher has loaded."""
    paths = []

    def record_and_load(record, *args):
        paths.append(record.path)
        return load_image(record, *args)

    monkeypatch.setattr(image_stream, "load_image", record_and_load)
    return paths


@pytest.mark.parametrize(
    ("class_names", "family"),
    [("a", "faster_rcnn"), ("abcdefgh", "faster_rcnn"), *(("abc", family) for family in FAMILIES)],
)
def test_stored_boxes_of_one_teacher_give_its_online_targets(tmp_path, records, class_names, family):
    teacher = make_teacher(class_names, family)
    labels = label_images({"t": teacher}, records, class_names, tmp_path / "labels")
    for path in records.paths:
        image, size = load_image(path, teacher.spec.get_resized_size)
        candidates = build_adapter(teacher.detector).predict_candidates(
            [torch.from_numpy(image).permute(2, 0, 1)], DEFAULT_MIN_OBJECTNESS
        )
        scale = torch.tensor(size * 2) / torch.tensor(image.shape[1::-1] * 2)
        online = apply_nms_and_box_voting(replace(candidates, boxes=candidates.boxes * scale), 0.1)
        stored = load_batch(labels, [path])
        expected, actual = (
            PseudoLabeler(len(class_names), threshold=0.1)(pseudo_boxes) for pseudo_boxes in (online, stored)
        )
        assert expected.accepted_mask.any()
        for name in ("boxes", "labels", "cls_weight", "reg_weight"):
            assert_close(getattr(actual, name), getattr(expected, name), atol=2e-3, rtol=0)
        assert_close(stored.probabilities, online.probabilities, atol=0.05, rtol=0)


def test_sharded_and_resumed_passes_label_each_image_once(tmp_path, records, loaded_paths):
    arguments = ({"t": make_teacher()}, records, "abc")
    expected = load_batch(label_images(*arguments, tmp_path / "single"), records.paths)
    loaded_paths.clear()
    label_images(*arguments, tmp_path / "sharded", rank=1, world_size=2)
    assert sorted(loaded_paths) == sorted(records.paths[2:4])
    resumed = label_images(*arguments, tmp_path / "sharded")
    assert sorted(loaded_paths) == sorted(records.paths)
    assert_close(load_batch(resumed, records.paths), expected, atol=0, rtol=0)


def test_stale_or_truncated_shards_are_recomputed(tmp_path, records, loaded_paths):
    teacher = make_teacher()
    directory = tmp_path / "labels"

    def count_relabeled(teacher=teacher, class_names="abc", **options):
        loaded_paths.clear()
        label_images({"t": teacher}, records, class_names, directory, **options)
        return len(loaded_paths)

    assert [count_relabeled(), count_relabeled()] == [5, 0]
    (last_shard,) = directory.glob("2-*")
    last_shard.write_bytes(last_shard.read_bytes()[:-1])
    assert count_relabeled() == 1
    save_image(tmp_path / "9.png", make_scene(77))
    assert count_relabeled() == 2
    assert count_relabeled(make_teacher()) == 5
    assert count_relabeled(replace(teacher, classes=make_classes("bac"))) == 5
    assert count_relabeled(replace(teacher, spec=teacher.spec.model_copy(update={"max_size": 80}))) == 5
    assert count_relabeled(class_names="cba") == 5
    assert count_relabeled(min_objectness=0.1) == 5


def test_unreadable_image_has_no_boxes_and_does_not_shift_others(tmp_path, records):
    arguments = ({"t": make_teacher()}, records, "abc", tmp_path / "labels")
    expected = load_batch(label_images(*arguments), records.paths[1:4])
    for name in ("9.png", "5.png"):
        (tmp_path / name).write_text("corrupt")
    labels = label_images(*arguments)
    assert not load_batch(labels, records.paths[::4]).valid_mask.any()
    assert_close(load_batch(labels, records.paths[1:4]), expected)


def test_teachers_with_different_sizes_and_classes_are_fused(tmp_path, records, caplog):
    teachers = {
        "small": make_teacher("xa"),
        "large": make_teacher("ba", "retinanet", min_size=96, max_size=128),
    }
    labels = label_images(teachers, records, "abz", tmp_path / "forward")
    reversed_labels = label_images(dict(reversed(teachers.items())), records, "abz", tmp_path / "reversed")
    batch = load_batch(labels, records.paths)
    assert labels.uncovered_classes == ("z",) and "No teacher knows these classes: 'z'" in caplog.text
    assert batch.labels.any(1).all() and not batch.probabilities[..., 2].any()
    assert (batch.boxes[4].max() <= 100.01) and (batch.boxes[0].max() > 128)
    assert_close(load_batch(reversed_labels, records.paths), batch, atol=0, rtol=0)


def test_unusable_teachers_are_rejected_before_writing(tmp_path, records):
    diverged = make_teacher()
    next(diverged.detector.parameters()).data.fill_(np.nan)
    for teacher, message in ((make_teacher("xy"), "shares no class.*'x', 'y'"), (diverged, "not finite")):
        with pytest.raises(UserError, match=f"`teacher` runs/t .*{message}"):
            label_images({"runs/t": teacher}, records, "abc", tmp_path / "labels")
    assert not (tmp_path / "labels").exists()


@pytest.mark.parametrize("views", [Views(32, 48), Views(40, 40, fixed_size=(40, 40))], ids=["fit", "stretch"])
def test_stored_boxes_are_transformed_to_the_weak_view(records, tmp_path, views):
    ensemble = TeacherEnsemble({"t": make_teacher()}, make_classes("abc"), CPU)
    labels = ensemble.label_images(records, tmp_path / "labels")
    teacher = CachedTeacher(ensemble, labels, records, views)
    flips = set()
    for seed, record in enumerate(records):
        image, _ = load_image(record, views.get_resized_size)
        pair = views.pair(image, np.random.default_rng(seed))._replace(id=record.path)
        stored = load_batch(labels, [record.path])
        normalized = stored.boxes / torch.tensor([record.width, record.height] * 2)
        flips.add(is_flipped := bool(pair.weak.matrix[0, 0] < 0))
        if is_flipped:
            normalized[..., [0, 2]] = 1 - normalized[..., [2, 0]]
        actual = teacher.predict_pseudo_boxes([pair], min_score=0)
        expected = stored._replace(boxes=normalized * torch.tensor(pair.weak.image.shape[:0:-1] * 2))
        assert actual.labels.any()
        assert_close(actual, expected, atol=1e-3, rtol=0)
    assert flips == {False, True}


def test_image_outside_the_store_gets_the_boxes_that_it_would_have_stored(records, tmp_path):
    ensemble = TeacherEnsemble({"s": make_teacher(), "t": make_teacher("ab")}, make_classes("abc"), CPU)
    labels = ensemble.label_images(records, tmp_path / "labels")
    teacher = CachedTeacher(ensemble, labels, records, Views(64, 96))
    image = torch.from_numpy(load_image(records[2])[0]).permute(2, 0, 1)
    view = View(image, torch.eye(3, dtype=torch.float64))
    online, stored = (
        teacher.predict_pseudo_boxes([ViewPair(view, view, image_id)], min_score=0.2)
        for image_id in (None, records[2].path)
    )
    assert online.labels.any()
    assert_close(online, stored, atol=2e-3, rtol=0)
