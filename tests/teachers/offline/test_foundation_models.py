"""The frozen models' geometry, loading and output cache."""

import socket
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import avg_pool2d
from torch.testing import assert_close
from torchvision.ops import box_iou

from semidet import UserError
from semidet.config import build_foundation_models as builder
from semidet.config.build_crop_classifier import _build_crop_encoder
from semidet.modeling import box_refiner, coco_proposer, crop_encoder, weights
from semidet.modeling.box_refiner import MASK_STRIDE, TILE_SIZE, TILES_PER_MOSAIC, BoxRefiner, extract_tiles
from semidet.teachers.offline import foundation_models
from semidet.teachers.offline.foundation_models import CachedBoxRefiner, CachedCocoProposer, CachedCropEncoder
from semidet.teachers.offline.output_cache import OutputCache
from semidet.utils.device import select_device
from tests.support import make_random_boxes
from tests.teachers.offline import tiny_models


class BrightnessSegmenter(nn.Module):
    """Has SAM's interface. Each prompt's mask is the bright part of the whole mosaic."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, pixel_values, input_boxes, multimask_output):
        for left, top, right, bottom in input_boxes[0].long().tolist():
            assert pixel_values[0, 0, (top + bottom) // 2, (left + right) // 2] > 0
        logits = avg_pool2d(self.gain * pixel_values[:, :1], MASK_STRIDE)
        return SimpleNamespace(pred_masks=logits.expand(input_boxes.shape[1], -1, -1, -1)[None])


def draw_rectangle(box, width, height):
    image = torch.zeros(3, height, width, dtype=torch.uint8)
    left, top, right, bottom = box.long().tolist()
    image[:, top:bottom, left:right] = 255
    return image


def make_noise_image(width=96, height=64):
    return torch.randint(256, (3, height, width), dtype=torch.uint8)


@pytest.mark.parametrize("seed", range(5))
def test_tile_prompts_map_back_to_their_boxes(seed):
    torch.manual_seed(seed)
    width, height = torch.randint(2, 300, (2,)).tolist()
    boxes = make_random_boxes(7, width, height)
    tiles = extract_tiles(make_noise_image(width, height), boxes)
    assert_close(tiles.to_image_boxes(tiles.prompts), boxes, atol=1e-3, rtol=0)
    assert ((tiles.prompts > 0) & (tiles.prompts < TILE_SIZE)).all()


@pytest.mark.parametrize("seed", range(3))
def test_mosaics_recover_each_rectangle_from_a_jittered_prompt(seed):
    torch.manual_seed(seed)
    sizes = torch.randint(150, 250, (TILES_PER_MOSAIC + 3, 2)).tolist()
    expected = [(make_random_boxes(1, *size) + 8).round() for size in sizes]
    images = [draw_rectangle(box[0], *size) for box, size in zip(expected, sizes, strict=True)]
    prompts = [box + 4 * torch.rand(1, 4) - 2 for box in expected]
    prompts[1] = expected[1] = torch.zeros(0, 4)
    refined = CachedBoxRefiner(BoxRefiner(BrightnessSegmenter())).refine_boxes(images, prompts)
    assert_close(refined, expected, atol=1.5, rtol=0)


def test_empty_mask_leaves_the_prompt_unchanged():
    prompts = make_random_boxes(2, TILE_SIZE, TILE_SIZE)
    masks = torch.zeros(2, TILE_SIZE, TILE_SIZE, dtype=torch.bool)
    assert torch.equal(box_refiner._enclose_masks(masks, prompts), prompts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [(96, 64), (1, 1), (1333, 2)])
def test_models_return_finite_float32_outputs_inside_the_image(size, dtype):
    encoder, proposer, refiner = models = (
        tiny_models.build_tiny_crop_encoder(),
        tiny_models.build_tiny_coco_proposer(),
        tiny_models.build_tiny_box_refiner(),
    )
    for model in models:
        model.network.to(dtype)
    images, boxes = [make_noise_image(*size)], [make_random_boxes(2, *size)]
    features = CachedCropEncoder(encoder).encode_boxes(images, boxes)
    (proposals,) = CachedCocoProposer(proposer).propose_boxes(images)
    (refined,) = CachedBoxRefiner(refiner).refine_boxes(images, boxes)
    for output in (*features, proposals, refined):
        assert output.dtype == torch.float32 and output.isfinite().all()
    output_boxes = torch.cat([proposals[:, :4], refined])
    assert ((output_boxes >= 0) & (output_boxes <= torch.tensor(size * 2))).all()


def test_chunks_keep_the_order_of_the_crops(monkeypatch):
    monkeypatch.setattr(foundation_models, "CROPS_PER_CHUNK", 2)
    encoder = tiny_models.build_tiny_crop_encoder()
    images, boxes = [make_noise_image() for _ in range(3)], list(map(make_random_boxes, (3, 0, 2)))
    expected = encoder(torch.cat(list(map(crop_encoder.extract_crops, images, boxes, strict=True))))
    assert_close(CachedCropEncoder(encoder).encode_boxes(images, boxes)[:2], expected, atol=0.01, rtol=0.01)


def test_cache_computes_only_new_inputs_or_with_new_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIDET_CACHE", str(tmp_path))
    model = nn.Linear(2, 2).requires_grad_(False)
    inputs = torch.rand(3, 2)

    def get_computed_indices(rows):
        computed_indices = []
        outputs = OutputCache(model).load_or_compute(
            [[row] for row in rows], lambda indices: computed_indices.extend(indices) or model(rows[indices])
        )
        assert_close(torch.stack(outputs), model(rows))
        return computed_indices

    assert get_computed_indices(inputs[:2]) == [0, 1]
    assert get_computed_indices(inputs.flip(0)) == [0]
    assert get_computed_indices(inputs) == []
    model.bias += 1
    assert get_computed_indices(inputs) == [0, 1, 2]
    (tmp_path / "foundation-models.sqlite").write_text("corrupt" * 100)
    assert get_computed_indices(inputs) == [0, 1, 2]


@pytest.fixture
def model_directory(tmp_path, monkeypatch, capfd):
    """Holds the tiny SAM and DETR, and replaces their downloads."""
    tiny_models.build_tiny_box_refiner().network.save_pretrained(tmp_path / box_refiner.MODEL_NAME)
    tiny_models.build_tiny_coco_proposer().network.save_pretrained(tmp_path / coco_proposer.MODEL_NAME)
    monkeypatch.setattr(builder, "download_transformers_model", lambda name: tmp_path / name)
    capfd.readouterr()
    return tmp_path


def test_loading_is_silent_and_preserves_the_global_state(model_directory, monkeypatch, capfd):
    from transformers import logging

    monkeypatch.setattr(
        builder, "load_crop_encoder", lambda *_: CachedCropEncoder(tiny_models.TinyCropEncoder())
    )
    rng_state, verbosity = torch.get_rng_state(), logging.get_verbosity()
    models = builder.build_foundation_models("pretrained", "pretrained", select_device("cpu"))
    assert len(models.available_names) == 3
    assert capfd.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert logging.get_verbosity() == verbosity and logging.is_progress_bar_enabled()


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors"])
def test_truncated_model_file_is_named(model_directory, filename):
    path = model_directory / coco_proposer.MODEL_NAME / filename
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=f"{coco_proposer.MODEL_NAME} in .* cannot be read"):
        builder.build_foundation_models("pretrained", "none", select_device("cpu"))


def raise_connection_error(*arguments):
    raise ConnectionError


def test_failed_downloads_are_logged_and_leave_no_model(monkeypatch, caplog):
    _build_crop_encoder.cache_clear()
    monkeypatch.setattr(weights, "_download_from_hub", raise_connection_error)
    assert (
        builder.build_foundation_models("pretrained", "pretrained", select_device("cpu")).available_names
        == []
    )
    assert caplog.text.count("The offline labeler continues without") == 3


@pytest.mark.real_weights
def test_real_models_find_refine_and_embed_a_shape(tmp_path, monkeypatch, capfd):
    try:
        weights.download_weights(crop_encoder.MODEL_NAME)
        for name in (box_refiner.MODEL_NAME, coco_proposer.MODEL_NAME):
            weights.download_transformers_model(name)
    except UserError as error:
        pytest.skip(str(error))
    capfd.readouterr()
    monkeypatch.setenv("SEMIDET_CACHE", str(tmp_path))
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("Cached models need no network."))
    models = builder.build_foundation_models("pretrained", "pretrained", select_device("cpu", "float32"))

    pixels = np.full((160, 240, 3), 200, np.uint8)
    draw_disc = partial(cv2.circle, pixels, color=(220, 40, 30), thickness=-1, lineType=cv2.LINE_AA)
    draw_disc(center=(70, 80), radius=40)
    draw_disc(center=(180, 60), radius=30)
    images = [torch.from_numpy(pixels).permute(2, 0, 1)]
    discs = torch.tensor([[30.0, 40, 111, 121], [150, 30, 211, 91]])
    prompts = discs + torch.tensor([-7, 5, 6, 8])
    (refined,) = models.box_refiner.refine_boxes(images, [prompts])
    assert box_iou(prompts, discs).diag().max() < 0.8
    assert box_iou(refined, discs).diag().min() > 0.9

    (proposals,) = models.coco_proposer.propose_boxes(images)
    assert box_iou(proposals[proposals[:, 4] > 0.1, :4], discs).amax(0).min() > 0.7

    background = torch.tensor([[130.0, 105, 230, 155]])
    for features in models.crop_encoder.encode_boxes(images, [torch.cat([discs, background])]):
        disc_similarity, background_similarity = torch.cosine_similarity(features[:1], features[1:])
        assert disc_similarity > background_similarity
    assert capfd.readouterr() == ("", "")
