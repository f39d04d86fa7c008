import argparse

import numpy as np

from semidet.data import load_image, load_validation_records
from semidet.deploy import SavedModel
from tests.support import SPEC, build_tiny_detector
from tools import benchmark_tiling


def crop_objects(records):
    for record in records:
        image, _ = load_image(record)
        for (left, top, right, bottom), label in zip(record.boxes.astype(int), record.labels, strict=True):
            yield label, image[top:bottom, left:right].tobytes()


def test_mosaics_keep_their_objects_and_are_scored(scenes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(benchmark_tiling, "MOSAIC_SIDE", 2)
    frames = load_validation_records(scenes["val"], scenes["images"])[:4]
    mosaics = benchmark_tiling.write_mosaics(frames, tmp_path)
    assert np.array_equal(mosaics.sizes, 2 * frames.sizes[:1])
    assert list(crop_objects(mosaics)) == list(crop_objects(frames))

    model = SavedModel(build_tiny_detector(), SPEC, frames.classes)
    benchmark_tiling.measure_accuracy(argparse.Namespace(sahi=False, seeds=[0]), model, frames)
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], len(row)) for row in rows] == [("Separate frames", 2), ("No tiles", 2), ("semidet", 5)]
