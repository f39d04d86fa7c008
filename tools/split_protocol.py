"""Write the labeled and unlabeled splits of a published protocol. docs/benchmarks.md has the commands."""

import argparse
import json
import os
import sys
from hashlib import sha256
from pathlib import Path
from typing import Any

from semidet import UserError
from semidet.data.io.documents import read_json, read_lines, read_text
from semidet.data.io.files import get_stem


def split_coco(root: Path, percent: float, seed: int = 1, published: Path | None = None) -> Path:
    """Write `labeled.json`, with only the selected images' labels, and `unlabeled.txt`, listing the rest."""
    coco = read_json(str(root / "annotations/instances_train2017.json"))
    # The protocols sample from the images with an object that is not a crowd, in the order of their ids.
    eligible_ids = sorted({box["image_id"] for box in coco["annotations"] if not box.get("iscrowd")})
    expected_count = int(percent / 100 * len(eligible_ids))
    if not 0 < expected_count < len(eligible_ids):
        raise UserError(
            f"--percent {percent:g} of {len(eligible_ids)} images leaves a split empty. Change it."
        )
    if published:
        labeled_ids = _read_published_ids(published, coco["images"], eligible_ids, percent, seed)
    else:
        # A hash gives the same order on every machine and release, so a seed's 1% lies within its 5%.
        labeled_ids = set(
            sorted(eligible_ids, key=lambda image: sha256(f"{seed} {image}".encode()).digest())[
                :expected_count
            ]
        )
    if abs(len(labeled_ids) - expected_count) > 1 + 0.05 * expected_count:
        raise UserError(
            f"{published} names {len(labeled_ids)} images, but {percent:g}% is {expected_count}. "
            "Check --percent."
        )
    output_directory = root / f"split-{percent:g}"
    output_directory.mkdir(exist_ok=True)
    labeled = {
        "images": [image for image in coco["images"] if image["id"] in labeled_ids],
        "annotations": [box for box in coco["annotations"] if box["image_id"] in labeled_ids],
    }
    (output_directory / "labeled.json").write_text(json.dumps(coco | labeled), "utf-8")
    unlabeled_names = [image["file_name"] for image in coco["images"] if image["id"] not in labeled_ids]
    _write_image_list(
        output_directory / "unlabeled.txt", [root / "train2017" / name for name in unlabeled_names]
    )
    return output_directory


def split_voc(root: Path) -> Path:
    """List VOC12's trainval images as the unlabeled split. Its directory also contains other images."""
    names = _read_stripped_lines(root / "VOC2012/ImageSets/Main/trainval.txt")
    _write_image_list(root / "unlabeled.txt", [root / f"VOC2012/JPEGImages/{name}.jpg" for name in names])
    return root / "unlabeled.txt"


def _read_published_ids(
    path: Path, images: list[dict], eligible_ids: list[int], percent: float, seed: int
) -> set[int]:
    is_json = read_text(str(path)).lstrip().startswith(("{", "["))
    entries: Any = read_json(str(path)) if is_json else _read_stripped_lines(path)
    if isinstance(entries, dict) and "images" in entries:
        entries = [image["id"] for image in entries["images"]]
    elif isinstance(entries, dict):  # Unbiased Teacher's table of indices
        indices = entries.get(str(float(percent)), {}).get(str(seed))
        if not indices or max(indices) >= len(eligible_ids):
            raise UserError(f"{path} has no list for {percent:g}% of these images with the seed {seed}.")
        entries = [eligible_ids[index] for index in indices]
    ids = {str(key): image["id"] for image in images for key in (image["id"], get_stem(image["file_name"]))}
    if unknown := [entry for entry in entries if get_stem(str(entry)) not in ids]:
        raise UserError(f"{path} names {unknown[0]!r}, which is no training image's id or file name.")
    return {ids[get_stem(str(entry))] for entry in entries}


def _read_stripped_lines(path: Path) -> list[str]:
    return [line.strip() for _, line in read_lines(str(path))]


def _write_image_list(path: Path, images: list[Path]) -> None:
    path.write_text("".join(f"{os.path.relpath(image, path.parent)}\n" for image in images), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    protocols = parser.add_subparsers(required=True)
    coco, voc = protocols.add_parser("coco"), protocols.add_parser("voc")
    for subparser, split in ((coco, split_coco), (voc, split_voc)):
        subparser.add_argument("root", type=Path)
        subparser.set_defaults(split=split)
    coco.add_argument("--percent", type=float, required=True)
    coco.add_argument("--seed", type=int, default=1)
    coco.add_argument(
        "--published", type=Path, help="a list of the labeled images, instead of a random sample"
    )
    options = vars(parser.parse_args())
    try:
        print(f"Wrote {options.pop('split')(**options)}")
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
