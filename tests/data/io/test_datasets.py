import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision import datasets, tv_tensors

from semidet.data import load_image
from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    get_labels_by_file_name,
    make_scene,
    make_scenes,
    prepare_data,
    write_labeled_images,
)

TARGET = {"boxes": torch.tensor([BOX]), "labels": torch.tensor([1])}


class CallableDataset(torch.utils.data.Dataset):
    def __init__(self, make_item, length=3, classes=None):
        self.make_item = make_item
        self.length = length
        if classes:
            self.classes = classes

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make_item(index)


def to_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)


@pytest.mark.parametrize(
    "convert", [Image.fromarray, np.asarray, to_tensor, lambda image: to_tensor(image) / 255]
)
def test_pil_array_and_tensor_items_are_accepted(convert):
    data = prepare_data(
        CallableDataset(lambda index: (convert(make_scene(index)), TARGET)),
        CallableDataset(lambda index: convert(make_scene(index + 10))),
    )
    assert get_labels_by_file_name(data.labeled)["labeled[2]"] == [("1", BOX)]
    assert np.array_equal(load_image(data.labeled[2])[0], make_scene(2))
    assert np.array_equal(load_image(data.unlabeled[1])[0], make_scene(11))


def test_box_format_and_class_names_are_read_through_a_subset():
    boxes = tv_tensors.BoundingBoxes([[25, 35, 30, 30]], format="CXCYWH", canvas_size=(64, 96))
    dataset = CallableDataset(
        lambda index: (make_scene(index), TARGET | {"boxes": boxes}), classes=["__background__", "cat"]
    )
    assert get_labels_by_file_name(prepare_data(Subset(dataset, [1])).labeled) == {
        "labeled[0]": [("cat", BOX)]
    }


def test_coco_detection_is_read_and_audited_against_files(tmp_path):
    dataset = datasets.CocoDetection(
        tmp_path / "a" / "images", write_labeled_images(tmp_path / "a", make_scenes(range(3)))
    )
    data = prepare_data(dataset, dataset, write_labeled_images(tmp_path / "val", make_scenes([1])))
    assert get_labels_by_file_name(data.labeled) == {f"labeled[{index}]": [("cat", BOX)] for index in (0, 2)}
    assert (len(data.unlabeled), len(data.leaks)) == (2, 2)
    assert not len(data.unlabeled.boxes)


def test_dataset_gets_a_holdout_and_its_empty_images_are_unlabeled():
    empty_target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}
    data = prepare_data(
        CallableDataset(lambda index: (make_scene(index), TARGET if index else empty_target), 30)
    )
    assert len(data.val) >= 5 and len(data.val) + len(data.labeled) == 29
    assert np.array_equal(load_image(data.unlabeled[0])[0], make_scene(0))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (CallableDataset(lambda index: (make_scene(index), 3)), r"labeled\[0\] has the target 3"),
        (
            CallableDataset(lambda index: (to_tensor(make_scene(index)) / 50 - 2, TARGET)),
            "leave normalization to the detector",
        ),
        (
            CallableDataset(lambda index: (torch.rand(3, 64, 96), TARGET)),
            "Remove the Dataset's random transforms",
        ),
        (
            CallableDataset(lambda index: (make_scene(index), TARGET), classes=["cat", "dog"]),
            "from 0 or from 1",
        ),
        (42, "Give a path, or a Dataset"),
    ],
)
def test_invalid_dataset_error_names_the_cause(dataset, message):
    with pytest.raises(UserError, match=message):
        prepare_data(dataset)
