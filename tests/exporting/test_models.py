"""Both files compute what the dense model does, on inputs that the export never saw."""

import copy

import onnx
import pytest
import torch
from torch import nn

import sparta_tune
from tests.exporting.serving import error, run, session
from tests.graph.text_models import MaskedMean, text_model, with_dead_parts

pytestmark = pytest.mark.usefixtures("kernels_win")


def tokens(*lengths, left=False, holes=False):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask & (torch.arange(max(lengths)) != 1) if holes else mask
    return {"input_ids": torch.randint(3, 99, mask.shape) * mask, "attention_mask": mask.long()}


def exported(model, sample, folder, **options):
    dense = copy.deepcopy(model)
    sparta_tune.tune(model, sample, max_trials=1, **options)
    return dense, sparta_tune.export(model, sample, folder)


def kinds(path):
    return [node.op_type.rpartition("_")[0] or node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("name", ["encoder", "llama"])
@torch.no_grad()
def test_a_text_model_at_any_batch_length_and_padding(name, tmp_path):
    model = with_dead_parts(text_model(name))
    model = MaskedMean(model).eval() if name == "encoder" else model
    dense, report = exported(model, tokens(9, 5, 7), tmp_path, fuse=True, skip_padding=name == "llama")
    assert [one.name for one in report.inputs] == ["input_ids", "attention_mask"]
    assert all(report.regions.values()) and {"chain", "dense_attention", "Compress"} <= {
        *kinds(tmp_path / "tuned.onnx")
    }
    standard = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(standard, full_check=True)
    assert [one.domain for one in standard.opset_import] == [""]
    shapes = {tuple(one.dims) for one in standard.graph.initializer}
    assert {(48, 60), (60, 48)} <= shapes and not {(48, 80), (80, 48)} & shapes  # the dead neurons are gone
    calls = [
        tokens(1),
        tokens(70, 3, 1, 64),
        tokens(6, 2, left=True),
        tokens(8, 5, holes=True),
        tokens(*[4] * 40),
    ]
    for file, threads in [("model.onnx", 2), ("tuned.onnx", 1), ("tuned.onnx", 3)]:
        opened = session(tmp_path, file, threads)
        for call in calls:
            assert error(run(opened, call), (dense if name == "encoder" else model)(**call)) < 1e-4


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(nn.Conv2d(16, 24, 3, padding=1), nn.ReLU6(), nn.Conv2d(24, 16, 1))
        self.grouped, self.head = nn.Conv2d(16, 16, 3, groups=4), nn.Linear(16, 20)
        self.stem[1].running_mean.normal_()

    def forward(self, image):
        x = self.stem(image)
        x = torch.relu(self.block(x) + x)
        return {"features": x, "logits": self.head(self.grouped(x).mean((2, 3)))}


@torch.no_grad()
def test_a_channels_last_resnet_that_was_tuned_without_fusion(tmp_path):
    model = Residual().eval().to(memory_format=torch.channels_last)
    sparta_tune.sparsify.prune(model, 0.8, types=(nn.Conv2d, nn.Linear))
    dense, report = exported(model, torch.randn(1, 3, 20, 24), tmp_path)
    assert (report.inputs, [one.name for one in report.outputs]) == (
        [("image", "float32", ["batch", 3, 20, 24])],
        ["features", "logits"],
    )
    assert kinds(tmp_path / "tuned.onnx").count("conv_chain") == 2
    for file in "model.onnx", "tuned.onnx":
        for batch in 1, 11:
            image = torch.randn(batch, 3, 20, 24)
            assert error(run(session(tmp_path, file), {"image": image}), dense(image)) < 1e-5


class Branching(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.layer, self.factor = nn.Linear(8, 8), factor

    def forward(self, x, other):
        return (self.layer(x) - 1).relu() * self.factor(x.shape[1], other.shape[1]) * other[:, :1].abs()


@pytest.mark.parametrize(
    ("factor", "shapes"),
    [
        (lambda n, _: (2 if n > 100 else 1) if n > 4 else 1, r"\[2, 129, 8\], \[2, 5, 8\]"),
        (lambda _, n: 2 if n > 2048 else 1, r"\[2, 3, 8\], \[2, 2049, 8\]"),
    ],
)
def test_code_that_branches_on_a_size_is_refused_and_an_earlier_export_stays(factor, shapes, tmp_path):
    model = Branching(factor)
    report = sparta_tune.export(model.layer, torch.randn(4, 8), tmp_path)
    assert "not tuned" in str(report) and model.training
    (tmp_path / "mine.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"differs from the model .* {shapes}"):
        sparta_tune.export(model, [torch.randn(4, 3, 8), torch.randn(4, 5, 8)], tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


class PlainMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding).mean(1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_model_that_reads_the_zeros_of_torchs_encoder_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\[2, 5\].*set its use_nested_tensor to False"):
        sparta_tune.export(
            PlainMean(), [torch.randn(3, 5, 16), torch.zeros(3, 5, dtype=torch.bool)], tmp_path
        )


def test_bad_input_is_named(tmp_path, monkeypatch):
    layer, x, out = nn.Linear(8, 8), torch.randn(4, 8), tmp_path / "out"
    (tmp_path / "notes.txt").touch()
    for arguments, options, kind, message in [
        ((layer, x, tmp_path), {}, FileExistsError, "holds notes.txt"),
        ((layer, torch.randn(4, 9), out), {}, ValueError, "rejected sample_inputs"),
        ((copy.deepcopy(layer).bfloat16(), x, out), {}, ValueError, "weight is torch.bfloat16"),
        ((layer, ["a text"], out), {}, ValueError, "no tokenizer"),
        ((layer, x, out), {"targets": ["avx3"]}, ValueError, "'avx3' is no instruction set"),
        ((layer, x, out), {"targets": ["neon"]}, ValueError, "cannot run neon"),
    ]:
        with pytest.raises(kind, match=message):
            sparta_tune.export(*arguments, **options)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(FileNotFoundError, match=r"a C compiler.*'no-such-compiler' is not found"):
        sparta_tune.export(layer, x, out)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
