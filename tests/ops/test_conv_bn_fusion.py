import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from semidet.ops.conv_bn_fusion import FusedConv, fuse_conv_bn
from tests.support import compute_named_gradients, randomize_norms


def build_conv_bn_model(norm=FrozenBatchNorm2d):
    blocks = BasicBlock(8, 8, norm_layer=norm), Bottleneck(8, 2, norm_layer=norm)
    return randomize_norms(nn.Sequential(nn.Conv2d(3, 8, 3, bias=True), norm(8), nn.ReLU(), *blocks))


def count_fused_convs(module):
    return sum(isinstance(child, FusedConv) for child in fuse_conv_bn(module).modules())


@pytest.mark.parametrize("norm", [FrozenBatchNorm2d, nn.BatchNorm2d])
def test_values_and_gradients_are_unchanged(norm):
    model, images = build_conv_bn_model(norm).eval(), torch.randn(2, 3, 9, 9)
    assert count_fused_convs(model) == 6
    actual = fuse_conv_bn(model)(images)
    expected = model(images)
    assert_close(actual, expected)
    assert_close(
        compute_named_gradients(actual.sum(), model),
        compute_named_gradients(expected.sum(), model),
        atol=1e-3,
        rtol=1e-4,
    )


def test_trainable_batch_norm_is_not_fused():
    model = build_conv_bn_model(nn.BatchNorm2d).train()
    assert count_fused_convs(model) == 0


def test_hooked_convolution_keeps_its_output():
    model, images, outputs = build_conv_bn_model(), torch.randn(1, 3, 9, 9), []
    model[0].register_forward_hook(lambda _, __, output: outputs.append(output))
    model(images)
    fuse_conv_bn(model)(images)
    assert torch.equal(*outputs)


def test_module_with_custom_forward_is_not_fused():
    class Skip(nn.Sequential):
        def forward(self, features):
            return self[0](features) + self[1](features)

    model = Skip(nn.Conv2d(3, 3, 1), FrozenBatchNorm2d(3))
    assert count_fused_convs(model) == 0


def test_cached_module_reads_the_current_weights():
    model, images = build_conv_bn_model(), torch.randn(1, 3, 9, 9)
    fused = fuse_conv_bn(model)
    fused(images)
    model.load_state_dict(build_conv_bn_model().state_dict())
    assert fuse_conv_bn(model) is fused
    assert_close(fused(images), model(images))


@pytest.mark.parametrize(
    "modify",
    [
        lambda model: model[3].bn1.train(),
        lambda model: model[0].register_forward_hook(lambda module, inputs, output: -output),
        lambda model: model[3].register_forward_hook(lambda module, _, output: output + (module is model[3])),
        lambda model: setattr(model[3], "conv1", nn.Conv2d(8, 8, 1)),
        lambda model: setattr(model[3], "forward", torch.neg),
    ],
)
def test_modification_invalidates_the_cache(modify):
    model, images = build_conv_bn_model(nn.BatchNorm2d).eval(), torch.randn(2, 3, 9, 9)
    original_output = fuse_conv_bn(model)(images)
    modify(model)
    assert not torch.allclose(model(images), original_output)
    assert_close(fuse_conv_bn(model)(images), model(images), atol=1e-4, rtol=1e-4)


def test_cache_does_not_keep_the_model_alive():
    model = build_conv_bn_model()
    reference = weakref.ref(fuse_conv_bn(model))
    del model
    assert reference() is None


def test_threads_run_concurrently():
    model, images = build_conv_bn_model(), torch.randn(1, 3, 9, 9)
    expected = model(images)
    barrier = threading.Barrier(2, timeout=60)

    def wait_for_other_thread(module, inputs):
        barrier.wait()

    model[2].register_forward_pre_hook(wait_for_other_thread)
    with ThreadPoolExecutor(2) as executor:
        assert_close(list(executor.map(fuse_conv_bn(model), [images] * 2)), [expected] * 2)
