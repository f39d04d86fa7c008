"""Convert a checkpoint of format version 1 to the current format."""

import re
from typing import Any

V1_DATA_KEYS = {
    "The labels (--labeled)": "labeled",
    "The frames (--unlabeled)": "unlabeled",
    "The validation labels": "val",
    "The labels withheld for target_precision": "calibration",
}
V1_BUDGET_KEYS = {
    "setup": "setup_seconds",
    "pause_share": "pause_fraction",
    "taken": "completed_steps",
    "used": "elapsed_seconds",
    "images": "image_count",
}
# The settings added since version 1, with the values that reproduce its behavior.
V1_SETTINGS: dict[str, Any] = {"keep_positions": False, "offline_labeler": "none", "tile_size": "none"}
V1_EVENT = "Resumed from a checkpoint of format version 1, which records no events or unlabeled image count."


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return `checkpoint` in the current format.

    Raises:
        KeyError: If a version 1 checkpoint lacks a required key.
    """
    if checkpoint["version"] > 1:
        return checkpoint
    state = checkpoint["state"]
    classifier_status = None
    if state:
        has_classifier = state["ranks"][0]["now"]["wrapper"]["_extra_state"]["opinions"]
        classifier_status = "used" if has_classifier else "disabled"
        usage: dict[str, Any] = {"trained_mask": None, "unreadable": []}
        state = state | {"ranks": [rank_state | {"usage": usage} for rank_state in state["ranks"]]}
        state["offline_labeling"] = {}
        state["budgets"] = {
            arm: {V1_BUDGET_KEYS.get(key, key): value for key, value in budget.items()}
            for arm, budget in state["budgets"].items()
        }
    return {
        "version": 2,
        "settings": V1_SETTINGS | checkpoint["settings"],
        "data": {
            split: _parse_split_summary(*checkpoint["data"][key]) for key, split in V1_DATA_KEYS.items()
        },
        "parents": checkpoint["parents"],
        "events": [V1_EVENT] if state else [],
        "second_opinion": classifier_status,
        "state": state,
    }


def _parse_split_summary(size_text: str, digest: str) -> dict[str, Any]:
    """Parse a version 1 `size_text`: "none", "12 images" or "1,200 images with 30 boxes"."""
    counts = [int(number) for number in re.findall(r"\d+", size_text.replace(",", ""))]
    image_count, box_count = [*counts, 0, 0][:2]
    return {"images": image_count, "boxes": box_count, "digest": digest}
