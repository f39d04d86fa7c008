import multiprocessing
import pickle
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from semidet import UserError
from semidet.augment import AugmentSettings, Views
from semidet.augment.object_bank import BankEntry, ObjectBank
from semidet.augment.patches import Patch
from semidet.data import load_image, prepare_training_data, workers
from semidet.data.io.datasets import build_dataset_records
from semidet.data.loader import TrainLoader
from semidet.data.sampler import STEPS_BETWEEN_VIEWS, SampleKey
from semidet.data.train_dataset import ImageCache, UnlabeledDataset
from semidet.semisup.pseudo_label_cache import MAX_AGE_STEPS

# This script has no main guard, signals its workers as a terminal would, and never closes its loader.
UNGUARDED_SCRIPT = """
import multiprocessing, os, pickle, signal, sys
from semidet.augment import Views
from semidet.data import loader

print("started", flush=True)
loader.can_start_workers = lambda: True
with open(sys.argv[1], "rb") as file:
    train_loader = loader.TrainLoader(Views(64, 64), pickle.load(file), 0, 0, num_workers=1)
train_loader.next_labeled_batch(1)
(worker,) = multiprocessing.active_children()
os.kill(worker.pid, signal.SIGINT)
os.kill(worker.pid, signal.SIGTERM)
print(len(train_loader.next_labeled_batch(20)))
"""


@pytest.fixture(scope="module")
def data(scenes):
    return prepare_training_data(**scenes)


def build_loader(data, cache_bytes=10**9, num_workers=0, paste=1.0, **kwargs):
    return TrainLoader(
        Views(64, 64, AugmentSettings(paste=paste)), data, 0, cache_bytes, num_workers, **kwargs
    )


def read_labeled(loader, *batch_sizes):
    return [sample for size in batch_sizes for sample in loader.next_labeled_batch(size)]


def get_image_bytes(samples):
    return [sample.image.numpy().tobytes() for sample in samples]


def record_batches(loader):
    """Return the bytes of every tensor, over changes of batch size, repetition, subset and position."""
    tensors = []

    def read_step(labeled_count, unlabeled_count, views):
        for sample in loader.next_labeled_batch(labeled_count):
            tensors.extend([sample.image, *sample.target.values()])
        for pair in loader.next_unlabeled_batch(unlabeled_count, views):
            tensors.extend([*pair.weak, *pair.strong])

    read_step(4, 2, 1)
    state = loader.state_dict()
    for sizes in [(1, 2, 1), (5, 3, 2), (2, 3, 2)]:
        read_step(*sizes)
    loader.set_subsets([1, 5], [0, 2, 3])
    read_step(3, 3, 2)
    loader.load_state_dict(state)
    read_step(3, 3, 2)
    return [tensor.numpy().tobytes() for tensor in tensors]


def test_each_epoch_has_each_image_once_with_new_augmentation(data):
    samples = read_labeled(build_loader(data), *[4] * 6)
    first, second = ([sample.path for sample in epoch] for epoch in (samples[:12], samples[12:]))
    assert first != second
    assert len(set(first)) == len(set(second)) == 12
    assert len(set(get_image_bytes(samples))) == 24


def test_cache_is_bounded_and_neither_it_nor_batch_size_changes_samples(data):
    loader = build_loader(data, cache_bytes=30_000)
    expected = get_image_bytes(read_labeled(build_loader(data), *[4] * 6))
    assert get_image_bytes(read_labeled(loader, 9, 2, 13)) == expected
    assert 0 < loader._labeled.dataset.cache.used_bytes <= 30_000


def test_loading_does_not_advance_the_global_generator(data):
    rng_state = torch.get_rng_state()
    record_batches(build_loader(data))
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_loaded_state_reproduces_samples(data):
    saved, restored = build_loader(data), build_loader(data)
    saved.next_labeled_batch(5)
    saved.next_unlabeled_batch(3)
    restored.next_labeled_batch(1)
    restored.load_state_dict(saved.state_dict())
    assert record_batches(restored) == record_batches(saved)


def test_ranks_interleave_one_stream(data):
    views = Views(64, 64, AugmentSettings(paste=0))
    expected = get_image_bytes(read_labeled(TrainLoader(views, data, 0, 0, 0), 14))
    for rank in range(2):
        loader = TrainLoader(views, data, 0, 0, 0, rank, world_size=2)
        assert get_image_bytes(read_labeled(loader, 7)) == expected[rank::2]


def test_subsets_restrict_each_stream_until_they_are_reset(data):
    loader = build_loader(data)
    loader.set_subsets([7, 2], [1, 4, 9])
    assert {sample.path for sample in read_labeled(loader, 6)} == set(data.labeled.select([7, 2]).paths)
    pairs = loader.next_unlabeled_batch(6)
    assert sorted(loader.unlabeled_indices) == [1, 1, 4, 4, 9, 9]
    assert [pair.id for pair in pairs] == data.unlabeled.select(loader.unlabeled_indices).paths
    loader.set_subsets()
    expected = [sample.path for sample in read_labeled(build_loader(data), 18)[6:]]
    assert [sample.path for sample in read_labeled(loader, 12)] == expected
    with pytest.raises(ValueError, match="at least one index"):
        loader.set_subsets([])


def test_unreadable_unlabeled_images_are_replaced_until_none_is_readable(scenes, tmp_path):
    directory = shutil.copytree(scenes["unlabeled"], tmp_path / "unlabeled")
    loader = build_loader(prepare_training_data(**scenes | {"unlabeled": directory}), cache_bytes=0)
    (directory / "3.png").unlink()
    assert len(loader.next_unlabeled_batch(12)) == 12
    assert loader.unreadable == {str(directory / "3.png")}
    shutil.rmtree(directory)
    with pytest.raises(UserError, match="can no longer be read"):
        loader.next_unlabeled_batch(1)


@pytest.mark.parametrize("world_size", [1, 2])
def test_image_repeats_on_its_rank_before_its_pseudo_labels_expire(data, world_size):
    loader = build_loader(data, rank=world_size - 1, world_size=world_size)
    pairs = [loader.next_unlabeled_batch(1, views=5)[0] for _ in range(5 * STEPS_BETWEEN_VIEWS)]
    assert len(pairs) < MAX_AGE_STEPS
    assert [pair.id for pair in pairs] == [pair.id for pair in pairs[:STEPS_BETWEEN_VIEWS]] * 5
    assert len(set(get_image_bytes(pair.strong for pair in pairs))) == len(pairs)
    (next_pair,) = loader.next_unlabeled_batch(1, views=5)
    assert next_pair.id != pairs[0].id or world_size * STEPS_BETWEEN_VIEWS >= len(data.unlabeled)


def test_pickled_dataset_returns_the_same_sample_and_has_an_empty_cache(data):
    class LocalSettings(AugmentSettings):
        unpicklable: object = lambda: None

    views = Views(64, 64, LocalSettings(noise=1))
    dataset = UnlabeledDataset(data.unlabeled, views, 0, ImageCache(10**9))
    key = SampleKey(draw_index=5, image_index=2)
    expected = dataset[key].sample.strong.image
    restored = pickle.loads(pickle.dumps(dataset))
    assert restored.cache.used_bytes == 0 < dataset.cache.used_bytes
    assert torch.equal(restored[key].sample.strong.image, expected)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_match_in_process_loading_and_divide_the_cache(data, monkeypatch):
    monkeypatch.setattr(workers, "MIN_SHARED_MEMORY_BYTES", 0)
    unrelated_children = set(multiprocessing.active_children())
    with closing(build_loader(data, cache_bytes=120_000, num_workers=2, paste=0)) as loader:
        worker_count = len(set(multiprocessing.active_children()) - unrelated_children)
        assert worker_count == 4
        assert worker_count * loader._labeled.dataset.cache.capacity_bytes == 120_000
        assert record_batches(loader) == record_batches(build_loader(data, paste=0))
        assert not loader.next_unlabeled_batch(1)[0].weak.matrix.is_shared()
        # `close` must stop the workers even while something still references their iterator.
        iterator = loader._labeled._batches
        assert iterator is not None
    assert set(multiprocessing.active_children()) == unrelated_children


def test_one_worker_pastes_as_the_main_process_does(data, monkeypatch):
    monkeypatch.setattr(workers, "MIN_SHARED_MEMORY_BYTES", 0)
    with closing(build_loader(data, num_workers=1)) as loader:
        actual = read_labeled(loader, 4, 4, 4)
    assert any(sample.target["pasted"].any() for sample in actual)
    assert get_image_bytes(actual) == get_image_bytes(read_labeled(build_loader(data), 4, 4, 4))


def test_workers_paste_only_their_subset_and_prefetch_from_the_object_bank(data, monkeypatch):
    monkeypatch.setattr(workers, "MIN_SHARED_MEMORY_BYTES", 0)
    bank_label = len(data.labeled.classes) + 1
    objects = np.array([[2, 2, 6, 8, bank_label, 1, 1, 1]], np.float32)
    entry = BankEntry(Patch(torch.zeros(3, 10, 8, dtype=torch.uint8), objects), np.array([64, 64]))
    bank = ObjectBank([entry] * 100, Views(64, 64))

    def read_pasted_labels(loader):
        targets = [sample.target for sample in read_labeled(loader, 4, 4)]
        return {label for target in targets for label in target["labels"][target["pasted"]].tolist()}

    # Only the last image has the first class.
    is_last_image = data.labeled.image_indices == len(data.labeled) - 1
    data = replace(data, labeled=replace(data.labeled, labels=np.where(is_last_image, 1, 2)))
    with closing(build_loader(data, num_workers=1)) as loader:
        monkeypatch.setattr(loader._copy_paste, "into_view", None)
        loader.set_subsets([len(data.labeled) - 1])
        assert read_pasted_labels(loader) == {1}
        loader.set_object_bank(bank)
        assert read_pasted_labels(loader) == {1, bank_label}
        loader.next_unlabeled_batch(2)
        unlabeled_workers = loader._unlabeled._data_loader._iterator
        loader.set_object_bank(None)
        assert read_pasted_labels(loader) == {1}
        assert loader._unlabeled._data_loader._iterator is unlabeled_workers
    prefetched = bank.prefetched[0]
    assert bank.sample_patch(np.random.default_rng(0), use_soft_labels=True) is prefetched
    assert prefetched.objects[0, 4:].tolist() == objects[0, 4:].tolist()
    assert prefetched.image.dtype == torch.uint8


def test_pickled_object_bank_draws_the_same_patches():
    objects = np.array([[1, 1, 4, 4, 1, 1, 1, 1]], np.float32)
    images = [torch.randint(256, (3, 6 + index, 9), dtype=torch.uint8) for index in range(20)]
    bank = ObjectBank([BankEntry(Patch(image, objects), np.array([64, 64])) for image in images], Views())

    def sample_patches(source):
        return list(
            filter(None, (source.sample_patch(np.random.default_rng(seed), True) for seed in range(5)))
        )

    expected = sample_patches(bank)
    for source in (pickle.loads(pickle.dumps(bank)), bank):
        torch.testing.assert_close(sample_patches(source), expected)
    assert len({entry.patch.image.untyped_storage().data_ptr() for entry in bank._entries}) == 1
    assert len(pickle.loads(pickle.dumps(ObjectBank([], Views())))) == 0


@pytest.mark.parametrize("cause", ["unpicklable dataset", "small shared memory"])
def test_threads_replace_workers_that_cannot_start(data, monkeypatch, tmp_path, cause):
    class LocalDataset(list):
        pass

    if cause == "unpicklable dataset":
        images = LocalDataset(load_image(record)[0] for record in data.unlabeled)
        data = replace(data, unlabeled=build_dataset_records(images, "unlabeled"))
    else:
        monkeypatch.setattr(workers, "SHARED_MEMORY_DIRECTORY", tmp_path)
        monkeypatch.setattr(workers, "MIN_SHARED_MEMORY_BYTES", 2**70)
    unrelated_children = set(multiprocessing.active_children())
    with closing(build_loader(data, num_workers=2)) as loader:
        assert record_batches(loader) == record_batches(build_loader(data))
        assert set(multiprocessing.active_children()) == unrelated_children


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill terminates the process on Windows")
def test_unguarded_script_runs_once_and_its_workers_survive_signals(data, tmp_path):
    (tmp_path / "data.pickle").write_bytes(pickle.dumps(replace(data, unlabeled=data.unlabeled[:0])))
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "data.pickle"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout.split(), result.stderr) == (0, ["started", "20"], "")
