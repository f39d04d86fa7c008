import numpy as np
import torch

from semidet.augment import ViewPair
from semidet.augment.views import build_identity_view
from semidet.semisup.pseudo_label_cache import PseudoLabelCache


def test_version_1_state_keeps_both_weights():
    view = build_identity_view(np.zeros((32, 32, 3), np.uint8))
    version_1_fields = {
        "boxes": torch.tensor([[[4.0, 4.0, 20.0, 20.0]]]),
        "labels": torch.tensor([[1]]),
        "class_trust": torch.tensor([[0.75]]),
        "position_trust": torch.tensor([[0.25]]),
        "has_background": torch.tensor([True]),
        "soft_labels": None,
    }
    cache = PseudoLabelCache()
    cache.load_state_dict({"a.jpg": (0, view.matrix, version_1_fields)}, torch.device("cpu"))
    targets = cache.get_targets([ViewPair(view, view, "a.jpg")], 1, None)
    assert (targets.cls_weight.item(), targets.reg_weight.item()) == (0.75, 0.25)
