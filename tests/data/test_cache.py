import pickle

import numpy as np

from semidet.data import cache
from semidet.data.dedup import fingerprints
from tests.data.samples import get_file_names, make_scenes, prepare_data, write_labeled_images


def test_second_run_decodes_no_image(tmp_path, monkeypatch):
    annotation_path = write_labeled_images(tmp_path, make_scenes(range(20)))
    first = prepare_data(annotation_path, tmp_path / "images")
    monkeypatch.delattr(fingerprints, "load_image")
    assert get_file_names(prepare_data(annotation_path, tmp_path / "images").val) == get_file_names(first.val)


def test_corrupt_cache_does_not_change_results(tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIDET_CACHE", str(tmp_path / "cache"))
    annotation_path = write_labeled_images(tmp_path / "set", make_scenes(range(20)))
    first = prepare_data(annotation_path)
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(b"corrupt" * 100)
    assert get_file_names(prepare_data(annotation_path).val) == get_file_names(first.val)


def test_records_hold_no_python_object_for_each_image(tmp_path):
    """Forked workers would gradually copy such objects, by touching their reference counts."""
    records = prepare_data(write_labeled_images(tmp_path, make_scenes(range(3)))).labeled
    columns = [
        value
        for name, value in vars(records).items()
        if name not in ("classes", "datasets", "model_lineages", "intensity")
    ]
    assert all(isinstance(column, np.ndarray) and not column.dtype.hasobject for column in columns)
    assert get_file_names(pickle.loads(pickle.dumps(records))) == get_file_names(records)


def test_source_change_in_subpackage_invalidates_cached_results(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "cache.py"))
    monkeypatch.setattr(cache, "_compute_source_digest", cache._compute_source_digest.__wrapped__)
    source_path = tmp_path / "dedup" / "duplicates.py"
    source_path.parent.mkdir()
    source_path.write_text("THRESHOLD = 1")
    assert cache.load_or_compute([], lambda: np.array([1])) == [1]
    assert cache.load_or_compute([], lambda: np.array([2])) == [1]
    source_path.write_text("THRESHOLD = 2")
    assert cache.load_or_compute([], lambda: np.array([2])) == [2]
