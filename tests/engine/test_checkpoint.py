import random

import pytest
import torch

from semidet import UserError
from semidet.engine.checkpoint import FORMAT_VERSION, read_checkpoint, write_checkpoint


def test_corruption_at_any_offset_is_rejected_or_harmless(tmp_path):
    path = tmp_path / "checkpoint.pt"
    weights = torch.rand(500)
    rng = random.Random(0)
    rejected_count = 0
    write_checkpoint(path, {"weights": weights})
    original = path.read_bytes()
    for offset in rng.sample(range(len(original)), 60):
        truncated = original[:offset]
        bit_flipped = truncated + bytes([original[offset] ^ 4]) + original[offset + 1 :]
        for corrupt in (truncated, bit_flipped):
            path.write_bytes(corrupt)
            try:
                assert torch.equal(read_checkpoint(path)["weights"], weights)
            except UserError as error:
                assert "is corrupt" in str(error)
                rejected_count += 1
    assert rejected_count > 90


def test_newer_format_version_requires_an_upgrade(tmp_path):
    torch.save({"version": FORMAT_VERSION + 1}, tmp_path / "checkpoint.pt")
    with pytest.raises(UserError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        read_checkpoint(tmp_path / "checkpoint.pt")


def test_loading_executes_no_code(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    torch.save({"version": 1, "state": FileCreator()}, tmp_path / "checkpoint.pt")
    with pytest.raises(UserError, match="not saved by this semidet"):
        read_checkpoint(tmp_path / "checkpoint.pt")
    assert not (tmp_path / "touched").exists()
