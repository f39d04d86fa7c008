"""Measure the lineage's missed copies and false positives, and its size and speed.

    python -m tools.lineage_rates --set TRAIN_LABELS VAL_LABELS --scale 120000

A set's validation split is assumed to contain no training image, so each match in it is a false positive.
Copies are made of training images. --scale pads the first set's lineage with synthetic hashes.
"""

import argparse
import json
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from semidet.data import Records, compute_fingerprints, load_image, load_validation_records
from semidet.data.dedup.leaks import audit_leaks
from semidet.data.lineage.lineage import Lineage
from semidet.data.lineage.perceptual_hash import match_perceptual_hashes
from tools.leak_rates import COPY_TRANSFORMS, MAX_COPIED_IMAGES

QUERY_COUNT = 5000


def count_missed_copies(lineage: Lineage, train: Records, temporary_directory: Path) -> dict[str, str]:
    sampled = train[:: -(-len(train) // MAX_COPIED_IMAGES)]
    source_images = [Image.fromarray(load_image(record)[0]) for record in sampled]
    missed = {}
    for name, (transform, suffix, quality) in COPY_TRANSFORMS.items():
        paths = [str(temporary_directory / f"{name} {index}.{suffix}") for index in range(len(source_images))]
        for image, path in zip(source_images, paths, strict=True):
            transform(image).save(path, quality=quality, compress_level=1)
        # The boxes are not transformed: a copy must be found whatever its labels are.
        copies = replace(sampled, packed_paths=Records.from_paths(paths).packed_paths)
        missed[f"missed: {name}"] = f"{len(paths) - len(lineage.find_images(copies))} / {len(paths)}"
    return missed


def count_neighbor_matches(train: Records) -> dict[str, str]:
    """Search a lineage of every 25th training image for the others, which include neighboring frames."""
    is_in_lineage = np.arange(len(train)) % 25 == 0
    lineage_records, queries = train.select(is_in_lineage), train.select(~is_in_lineage)
    matched_indices = list(Lineage.from_records(lineage_records).find_images(queries))
    clean_mask = audit_leaks(
        compute_fingerprints(queries)[0], compute_fingerprints(lineage_records)[0]
    ).clean_mask
    return {
        "other training images taken for one of every 25th": f"{len(matched_indices)} / {len(queries)}",
        "of those, images that the leak audit tells apart": f"{clean_mask[matched_indices].sum()}",
    }


def measure_at_scale(lineage: Lineage, val: Records, image_count: int) -> dict[str, str]:
    """Time lookups in a lineage padded with hashes of real brightness and windows, and random phases."""
    rng, source = np.random.default_rng(0), lineage.sources[0]
    table = np.resize(source.table, image_count)
    table["whole"][len(lineage) :] = rng.integers(256, size=table["whole"][len(lineage) :].shape)
    text = json.dumps(Lineage((replace(source, hashes=table.tobytes()),)).to_json())
    images = compute_fingerprints(val)[0].select(np.arange(QUERY_COUNT) % len(val))
    start = time.process_time()
    match_perceptual_hashes(images, Lineage.from_json(json.loads(text)).sources[0].table)
    return {
        f"size for {image_count:,} images": f"{len(text) / 1e6:.1f} MB",
        f"CPU time to read it and look up {QUERY_COUNT:,}": f"{time.process_time() - start:.1f} s",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", nargs=2, action="append", required=True, metavar=("TRAIN", "VAL"))
    parser.add_argument("--scale", type=int, metavar="IMAGES")
    arguments = parser.parse_args()
    for sources in arguments.set:
        with tempfile.TemporaryDirectory() as temporary_directory:
            os.environ["SEMIDET_CACHE"] = f"{temporary_directory}/cache"
            train, val = map(load_validation_records, sources)
            start = time.process_time()
            lineage = Lineage.from_records(train)
            rates = {
                "CPU time to hash an image": f"{(time.process_time() - start) / len(train) * 1e3:.1f} ms"
            }
            rates |= count_missed_copies(lineage, train, Path(temporary_directory)) | count_neighbor_matches(
                train
            )
            rates[f"false positives against {len(train):,}"] = f"{len(lineage.find_images(val))} / {len(val)}"
            if arguments.scale and sources is arguments.set[0]:
                rates |= measure_at_scale(lineage, val, arguments.scale)
            print(sources[0], *(f"{rate:>14}  {name}" for name, rate in rates.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
