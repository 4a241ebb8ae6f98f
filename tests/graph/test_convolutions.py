import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.graph.bound import fuse, run_fused
from tests.model.winners import close


class Block(nn.Module):
    """As torchvision and timm write it."""

    def __init__(self, ins, outs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(ins, 10, 1, bias=False), nn.BatchNorm2d(10)
        self.conv2, self.bn2 = nn.Conv2d(10, outs, 3, stride, 1), nn.BatchNorm2d(outs)
        self.relu, self.shortcut = nn.ReLU(inplace=True), None
        if stride > 1:
            self.shortcut = nn.Sequential(nn.Conv2d(ins, outs, 1, stride), nn.BatchNorm2d(outs, affine=False))

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.shortcut(x) if self.shortcut else x
        return out.relu_()


def prepared(model, spared=None):
    """Pruned, with dead channels and ones that nothing reads, and with statistics that matter."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Conv1d | nn.Conv2d) and module is not spared:
                module.weight.mul_(2 * (torch.rand(module.weight.shape) < 0.4))
                module.weight[1::3] = module.weight[:, 2::5] = 0
            elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                for vector in (*module.parameters(), module.running_mean):
                    vector.normal_()
                module.running_var.uniform_(0.5, 2)
    return model.eval(), copy.deepcopy(model)


def resnet():
    stem = nn.Conv2d(3, 12, 7, 2, 3), nn.BatchNorm2d(12), nn.ReLU6(inplace=True), nn.MaxPool2d(3, 2, 1)
    return prepared(nn.Sequential(*stem, Block(12, 20, 2), Block(20, 20, 1)), spared=stem[0])


def agree(model, twin, x, regions):
    found, expected = run_fused(model, x, regions=regions), twin(x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert found.stride() == expected.stride()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_resnet_matches_torch_at_any_size(layout):
    model, twin = resnet()
    fuse(model, "conv_chain", torch.randn(2, 3, 40, 50).to(memory_format=layout))
    for shape in [(2, 3, 40, 50), (5, 3, 33, 150), (3, 3, 20, 17)]:
        agree(model, twin, torch.randn(shape).to(memory_format=layout), regions=4)


def test_changed_statistics_weights_and_modes_are_followed():
    (model, twin), x = resnet(), torch.randn(2, 3, 30, 30)
    fuse(model, "conv_chain", x)
    agree(model, twin, x, regions=4)
    for each in (model, twin):
        each[4].bn1.bias.data += 1  # which moves the dead channels' constants
        each[0].weight.data[0] *= -2
    agree(model, twin, x, regions=4)
    close(model.train()(x), twin.train()(x), 1e-3)
    agree(model.eval(), twin.eval(), x, regions=4)
    for each in (model, twin):
        each[5].conv1.weight.data[1] = 0.1
    with pytest.warns(UserWarning, match="runs dense"):
        agree(model, twin, x, regions=3)


class Keeps(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(12, 20, 2), Block(20, 20, 1)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden) - hidden


def test_a_residual_that_is_read_later_is_not_overwritten():
    (model, twin), x = prepared(Keeps()), torch.randn(2, 12, 9, 9)
    fuse(model, "conv_chain", x)
    agree(model, twin, x, regions=3)


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv1d(6, 20, 3, padding=1), nn.Conv1d(20, 20, 3, 2, 1)
        self.conv3, self.norm = nn.Conv1d(20, 9, 2), nn.BatchNorm1d(20)

    def forward(self, x):
        hidden = functional.silu(self.norm(self.conv2(functional.gelu(self.conv1(x)))))
        return functional.max_pool1d(self.conv3(hidden), 2) + hidden[:, :9, :1]


def test_conv1d_with_smooth_activations_and_a_result_that_is_read_twice():
    model, twin = prepared(Speech())
    fuse(model, "conv_chain", torch.randn(2, 6, 100))
    for shape in [(2, 6, 100), (3, 6, 1301)]:
        agree(model, twin, torch.randn(shape), regions=2)


def test_hugging_faces_resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32, 48], depths=[1, 2], output_hidden_states=True
    )
    (model, twin), x = prepared(transformers.ResNetModel(config)), torch.randn(2, 3, 40, 40)
    fuse(model, "conv_chain", x)
    close(run_fused(model, x, regions=6).hidden_states, twin(x).hidden_states, 1e-3)
