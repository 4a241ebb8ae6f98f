"""Finding a model's pruned layers, recording the shapes that they see, and binding winners to them."""

from sparta_tune.model.api import load, refresh, restore, tune
from sparta_tune.model.compressing.compression import compress
from sparta_tune.model.pretrained.attention import use_sparse_attention
from sparta_tune.model.report import LayerReport, Report
from sparta_tune.model.reports.latest import LastCall, last_call
from sparta_tune.model.shipping import from_pretrained, save

__all__ = [
    "LastCall",
    "LayerReport",
    "Report",
    "compress",
    "from_pretrained",
    "last_call",
    "load",
    "refresh",
    "restore",
    "save",
    "tune",
    "use_sparse_attention",
]
