"""Prune a small transformer to 90%, tune and fuse it, and print the report. Nothing is downloaded."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

import sparta_tune


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(gelu(self.up(self.norms[1](x))))


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(Block(768, 12), Block(768, 12)).eval()
    sparta_tune.sparsify.prune(model, 0.9)
    x = torch.randn(2, 128, 768)
    with torch.no_grad():
        before = model(x)
        for precision in (None, "int8"):
            print(f"\ntune(model, x, precision={precision!r}, fuse=True)")
            print(sparta_tune.tune(model, x, precision=precision, fuse=True))
            print(f"Outputs differ by {(model(x) - before).norm() / before.norm():.0e}, by relative norm.")


if __name__ == "__main__":
    main()
