"""The lineage of a model: the labeled images that it was trained on, directly or through its ancestors."""

import base64
import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from semidet.data.dedup.fingerprints import FingerprintedImages, compute_fingerprints_strict
from semidet.data.dedup.leaks import audit_leaks
from semidet.data.lineage.perceptual_hash import (
    PERCEPTUAL_HASH_DTYPE,
    PERCEPTUAL_HASH_V1_DTYPE,
    compute_perceptual_hashes,
    match_perceptual_hashes,
    migrate_v1_hashes,
)
from semidet.data.records import Records
from semidet.errors import UserError

# The model file's header holds the lineage, and safetensors allows it 100 MB.
MAX_IMAGES = 600_000
# Label files hold lineages too, so the JSON has its own version. Version 1 has no such key.
FORMAT_VERSION = 2
_DIGEST_DTYPE = np.dtype("<u8")
_MODEL_LABELS_NAME = "model-labelled labels"


@dataclass(frozen=True)
class _Source:
    """The labeled images of one training run."""

    ancestors: tuple[str, ...]  # nearest first; empty for the model's own training images
    hashes: bytes = field(repr=False)
    # Digests of the run's validation images that match a hash, but that the pixel-level leak audit found to
    # be different images.
    distinct_digests: bytes = field(default=b"", repr=False)

    @property
    def table(self) -> NDArray[np.void]:
        return np.frombuffer(self.hashes, PERCEPTUAL_HASH_DTYPE)

    def contains(self, images: FingerprintedImages) -> NDArray[np.bool_]:
        is_member = ~np.isin(images.digests[:, 0], np.frombuffer(self.distinct_digests, _DIGEST_DTYPE))
        is_member[is_member] = match_perceptual_hashes(images.select(is_member), self.table) >= 0
        return is_member


@dataclass(frozen=True)
class Lineage:
    """Perceptual hashes of labeled images. They contain no paths or pixels."""

    sources: tuple[_Source, ...] = ()
    external_sources: tuple[str, ...] = ()  # pretrained weights whose lineage is unknown

    @classmethod
    def from_records(cls, labeled: Records, val: Records | None = None) -> Lineage:
        """Return the lineage of a model trained on `labeled`, including that of any model that made the
        labels.

        An image of `val` that only resembles a labeled image is recorded as distinct, so it never matches.
        """
        _check_size(len(labeled))
        images = compute_fingerprints_strict(labeled)
        hashes = compute_perceptual_hashes(images)
        source = _Source((), hashes[np.unique(hashes["digest"], return_index=True)[1]].tobytes())
        if val is not None:
            val_images = compute_fingerprints_strict(val)
            similar_images = val_images.select(source.contains(val_images))
            digests = similar_images.digests[:, 0]
            matches = audit_leaks(images, similar_images).matches
            distinct_digests = np.setdiff1d(digests, digests[matches[matches >= 0]])
            source = replace(source, distinct_digests=distinct_digests.astype(_DIGEST_DTYPE).tobytes())
        return cls((source,)).merge(cls.from_label_provenance(labeled))

    @classmethod
    def from_label_provenance(cls, labeled: Records) -> Lineage:
        """Return the merged lineage of the models that made any labels of `labeled`."""
        lineage = cls()
        for model_id, value in labeled.lineages.items():
            try:
                model_lineage = (
                    cls(external_sources=(_MODEL_LABELS_NAME,)) if value is None else cls.from_json(value)
                )
            except (KeyError, TypeError, ValueError) as error:
                image_path = labeled.get_path(
                    int(np.argmax(labeled.packed_model_ids == os.fsencode(model_id)))
                )
                raise UserError(
                    f"The lineage in the model-labelled labels of {image_path} is corrupt ({error!r:.100}). "
                    "Copy the labels again from where `semidet predict` wrote them."
                ) from error
            lineage = lineage.inherit(model_lineage, _MODEL_LABELS_NAME)
        return lineage

    def __len__(self) -> int:
        return sum(len(source.table) for source in self.sources)

    @property
    def inherited(self) -> Lineage:
        """The lineage without the images that the model itself was trained on."""
        return replace(self, sources=tuple(source for source in self.sources if source.ancestors))

    def inherit(self, other: Lineage, name: str) -> Lineage:
        """Return this lineage merged with `other`, that of the initial model or teacher called `name`."""
        sources = tuple(replace(source, ancestors=(name, *source.ancestors)) for source in other.sources)
        return self.merge(replace(other, sources=sources))

    def merge(self, other: Lineage) -> Lineage:
        """Return the union with `other`, in which each image occurs once."""
        known_digests = np.concatenate(
            [np.zeros(0, _DIGEST_DTYPE), *(source.table["digest"] for source in self.sources)]
        )
        sources = list(self.sources)
        for source in other.sources:
            if len(new_rows := source.table[~np.isin(source.table["digest"], known_digests)]):
                sources.append(replace(source, hashes=new_rows.tobytes()))
        merged = Lineage(tuple(sources), self.external_sources).with_external_sources(*other.external_sources)
        _check_size(len(merged))
        return merged

    def with_external_sources(self, *names: str) -> Lineage:
        return replace(self, external_sources=tuple(dict.fromkeys([*self.external_sources, *names])))

    def find_images(self, records: Records) -> dict[int, tuple[str, ...]]:
        """Map the index of each record in this lineage to the ancestors that it was inherited through."""
        ancestors_by_index: dict[int, tuple[str, ...]] = {}
        if not self.sources:
            return ancestors_by_index
        images = compute_fingerprints_strict(records)
        remaining_indices = np.arange(len(records))
        for source in self.sources:
            is_member = source.contains(images.select(remaining_indices))
            ancestors_by_index |= dict.fromkeys(remaining_indices[is_member].tolist(), source.ancestors)
            remaining_indices = remaining_indices[~is_member]
        return dict(sorted(ancestors_by_index.items()))

    def contains(self, images: FingerprintedImages) -> NDArray[np.bool_]:
        is_member = np.zeros(len(images), bool)
        for source in self.sources:
            is_member[~is_member] = source.contains(images.select(~is_member))
        return is_member

    def get_exclusion_mask(self, images: FingerprintedImages) -> NDArray[np.bool_]:
        """Return the `images` that validation must exclude: those in this lineage or that of their labels."""
        return self.merge(Lineage.from_label_provenance(images.records)).contains(images)

    def to_json(self) -> dict[str, Any]:
        sources = [
            {
                "through": list(source.ancestors),
                "sketches": _encode_base64(source.hashes),
                "cleared": _encode_base64(source.distinct_digests),
            }
            for source in self.sources
        ]
        return {"version": FORMAT_VERSION, "sources": sources, "outside": list(self.external_sources)}

    @classmethod
    def from_json(cls, value: Any) -> Lineage:
        """Parse the result of `to_json`. Any other `value` raises KeyError, TypeError or ValueError."""
        sources = (
            _Source(
                _parse_names(source["through"]),
                _decode_hashes(source["sketches"], value.get("version", 1)),
                _decode_rows(source["cleared"], _DIGEST_DTYPE),
            )
            for source in value["sources"]
        )
        return cls(tuple(sources), _parse_names(value["outside"]))


def _check_size(image_count: int) -> None:
    if image_count > MAX_IMAGES:
        raise UserError(
            f"The model would be trained on {image_count:,} labeled images, including inherited ones, and "
            f"its file can record {MAX_IMAGES:,}. Use fewer, and give the rest as unlabeled images."
        )


def _encode_base64(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _decode_rows(text: str, row_dtype: np.dtype) -> bytes:
    return np.frombuffer(base64.b64decode(text, validate=True), row_dtype).tobytes()


def _decode_hashes(text: str, version: int) -> bytes:
    if version == 1:
        return migrate_v1_hashes(
            np.frombuffer(_decode_rows(text, PERCEPTUAL_HASH_V1_DTYPE), PERCEPTUAL_HASH_V1_DTYPE)
        ).tobytes()
    if version != FORMAT_VERSION:
        raise ValueError(f"lineage version {version!r} is not in 1..{FORMAT_VERSION}; upgrade semidet")
    return _decode_rows(text, PERCEPTUAL_HASH_DTYPE)


def _parse_names(names: Any) -> tuple[str, ...]:
    return tuple(map(str, names))
