"""Matching of anchors or proposals to target boxes, and their sampling, batched with torchvision's rules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, Matcher
from torchvision.ops import box_iou

from semidet.ops import dispatch
from semidet.ops.dispatch import is_unmodified_instance
from semidet.structures.targets import Targets
from semidet.utils.box_ops import compute_box_area, compute_pairwise_intersection, compute_pairwise_iou
from semidet.utils.tensors import gather_rows

# Box-region pairs per chunk, to fit a CPU's cache or a small fraction of a GPU's memory.
CPU_PAIRS_PER_CHUNK = 2**18
GPU_PAIRS_PER_CHUNK = 2**26
# Above this many pairs in one image, a CPU compares each band of regions only with the boxes near it.
MAX_UNBANDED_PAIRS = 2**21
REGIONS_PER_BAND = 2048
# A region with more of its area inside an ignore region is not background: it may be one person of a crowd.
MAX_IGNORE_OVERLAP = 0.5

# Takes (B, M, 4) boxes, zero where padded, (B, A, 4) regions, and their (B, M, A) intersections, which it
# must not modify. Returns each region's matched box index, positive mask and negative mask, all (B, A).
MatchRule = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


@dataclass(frozen=True)
class SampledRegions:
    """The anchors or RoIs sampled for the loss. Every field is (B, N), or (B, N, 4) for boxes."""

    index: Tensor  # into the input regions
    valid: Tensor  # False for padding, where an image has too few regions
    regions: Tensor
    boxes: Tensor  # the matched box, or the region itself where there is none
    matched_indices: Tensor  # of that box in the targets
    labels: Tensor  # 0 for background
    cls_weight: Tensor
    reg_weight: Tensor


def has_default_matcher_and_sampler(stage: nn.Module) -> bool:
    """Return whether an RPN or RoI heads module uses torchvision's unmodified matcher and sampler."""
    return (
        stage.box_similarity is box_iou
        and is_unmodified_instance(stage.proposal_matcher, Matcher)
        and is_unmodified_instance(stage.fg_bg_sampler, BalancedPositiveNegativeSampler)
    )


def match_and_sample(
    stage: nn.Module, regions: Tensor, targets: Targets, valid_mask: Tensor | None = None
) -> SampledRegions:
    """Match regions to `targets`, and sample positives and negatives.

    Args:
        stage: The RPN or RoI heads, for its matcher and sampler.
        regions: (B, A, 4) anchors or proposals.
        valid_mask: (B, A) False for padding.
    """
    is_crowded = dispatch.is_cpu(regions) and targets.labels.shape[1] * regions.shape[1] > MAX_UNBANDED_PAIRS
    if is_crowded:
        results = [
            _match_in_bands(stage.proposal_matcher, image_regions, targets[i : i + 1])
            for i, image_regions in enumerate(regions)
        ]
        matched_indices, positive, negative = (torch.cat(tensors) for tensors in zip(*results, strict=True))
    else:
        matched_indices, positive, negative = match_regions(
            partial(match_by_iou, stage.proposal_matcher), regions, targets
        )
    if valid_mask is not None:
        positive = positive & valid_mask
        negative = negative & valid_mask
    index, valid = sample_balanced(stage.fg_bg_sampler, positive, negative)
    matched_indices = gather_rows(matched_indices, index)
    positive = gather_rows(positive, index) & valid
    regions = gather_rows(regions, index)
    return SampledRegions(
        index=index,
        valid=valid,
        regions=regions,
        boxes=torch.where(positive[..., None], gather_rows(targets.boxes, matched_indices), regions),
        matched_indices=matched_indices,
        labels=gather_rows(targets.labels, matched_indices) * positive,
        cls_weight=torch.where(positive, gather_rows(targets.cls_weight, matched_indices), valid.float()),
        reg_weight=gather_rows(targets.reg_weight, matched_indices) * positive,
    )


def match_regions(rule: MatchRule, regions: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """Match (B, A, 4) `regions` to `targets` by `rule`, honoring ignore regions and `has_background`.

    Returns:
        The matched box indices, the positive mask and the negative mask, all (B, A). An ignored region
        is in neither mask.
    """
    box_count = targets.labels.shape[1]
    if dispatch.is_cpu(regions):
        positions = torch.arange(1, box_count + 1)
        box_counts = (positions * (targets.labels > 0)).amax(1).clamp(min=1).tolist()
        max_pairs = CPU_PAIRS_PER_CHUNK
    else:  # Skipping the padding would take a host synchronization.
        box_counts = [box_count] * len(regions)
        max_pairs = GPU_PAIRS_PER_CHUNK
    chunk_size = max(1, max_pairs // (max(box_counts) * regions.shape[1]))
    chunks = [slice(start, start + chunk_size) for start in range(0, len(regions), chunk_size)]
    results = [_match_chunk(rule, regions[chunk], targets[chunk], max(box_counts[chunk])) for chunk in chunks]
    matched_indices, positive, negative = (torch.cat(tensors) for tensors in zip(*results, strict=True))
    return (
        matched_indices,
        positive & gather_rows(targets.accepted_mask, matched_indices),
        negative & targets.has_background[:, None],
    )


def _match_chunk(rule: MatchRule, regions: Tensor, targets: Targets, box_count: int) -> tuple[Tensor, ...]:
    boxes = targets.boxes[:, :box_count] * (targets.labels[:, :box_count, None] > 0)
    intersections = compute_pairwise_intersection(boxes, regions)
    matched_indices, positive, negative = rule(boxes, regions, intersections)
    ignored_area = intersections.mul_(targets.ignore_mask[:, :box_count, None]).amax(1)
    is_ignored = ignored_area > MAX_IGNORE_OVERLAP * compute_box_area(regions)
    return matched_indices, positive, negative & ~is_ignored


def _match_in_bands(matcher: Matcher, regions: Tensor, targets: Targets) -> tuple[Tensor, ...]:
    """Match one image's (A, 4) regions by IoU. Anchors are in row order, so a band overlaps few boxes."""
    boxes = targets.boxes[0]
    bands = []
    max_box_iou = torch.zeros(len(boxes))
    for band in regions.split(REGIONS_PER_BAND):
        is_near = (
            (targets.labels[0] > 0) & (boxes[:, 3] > band[:, 1].min()) & (boxes[:, 1] < band[:, 3].max())
        )
        is_near[0] = True  # a region that overlaps no box is matched to box 0
        near_indices = is_near.nonzero()[:, 0]
        max_box_iou[near_indices] = torch.maximum(
            max_box_iou[near_indices], compute_pairwise_iou(boxes[near_indices], band).amax(1)
        )
        bands.append((band, near_indices))
    results = []
    for band, near_indices in bands:
        rule = partial(match_by_iou, matcher, max_box_iou=max_box_iou[near_indices, None])
        matched_indices, positive, negative = match_regions(
            rule, band[None], targets.select_boxes(near_indices)
        )
        results.append((near_indices[matched_indices], positive, negative))
    return tuple(torch.cat(tensors, 1) for tensors in zip(*results, strict=True))


def match_by_iou(
    matcher: Matcher, boxes: Tensor, regions: Tensor, intersections: Tensor, max_box_iou: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Match regions to boxes as torchvision's `Matcher` does. This is a `MatchRule`.

    Args:
        matcher: The source of the IoU thresholds and of `allow_low_quality_matches`.
        boxes: (B, M, 4) target boxes.
        regions: (B, N, 4) anchors or proposals.
        intersections: (B, M, N) intersection areas of `boxes` and `regions`.
        max_box_iou: (M, 1) best IoU of each box over all bands. Defaults to the best over `regions`.

    Returns:
        Each region's best box index, the positive mask and the negative mask, each (B, N).
    """
    iou = compute_pairwise_iou(boxes, regions, intersections)
    matched_iou, matched_indices = iou.max(1)
    positive = matched_iou >= matcher.high_threshold
    if matcher.allow_low_quality_matches:
        # The clamp keeps a box that overlaps no region from tying with all of them at IoU 0.
        max_box_iou = iou.amax(2, keepdim=True) if max_box_iou is None else max_box_iou
        positive |= iou.sub_(max_box_iou.clamp(min=1e-12)).amax(1) >= 0
    return matched_indices, positive, (matched_iou < matcher.low_threshold) & ~positive


def sample_balanced(
    sampler: BalancedPositiveNegativeSampler, positive: Tensor, negative: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample positives up to `sampler.positive_fraction`, and fill the remainder with negatives.

    Returns:
        The (B, N) indices and their valid mask.
    """
    sample_size = min(sampler.batch_size_per_image, positive.shape[1])
    max_positives = min(int(sampler.batch_size_per_image * sampler.positive_fraction), sample_size)
    random_keys = torch.rand(positive.shape, device=positive.device).add_(1)
    positives = (random_keys * positive).topk(max_positives, sorted=False)
    priorities = random_keys.mul_(negative).scatter_add_(1, positives.indices, positives.values * 2)
    sampled = priorities.topk(sample_size, sorted=False)
    return sampled.indices, sampled.values > 0
