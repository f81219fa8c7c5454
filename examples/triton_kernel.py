"""Newton-Schulz on a product kernel in Triton, timed beside ours and then trained with."""

import sys

import torch
import triton
import triton.language as tl
from torch import Tensor

import orthostep

TILE, DEPTH = 128, 64


@triton.jit  # type: ignore[misc]
def _product(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, alpha: float, beta: float,
    rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr,
    b_down: tl.constexpr, b_across: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of D = alpha·A·B + beta·C. Only B may have strides."""
    matrix = tl.program_id(2).to(tl.int64)
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    a, b = a + matrix * rows * depth + i * depth, b + matrix * depth * columns + j * b_across
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(a + k[None, :], (i < rows) & (k[None, :] < depth), 0.0)
        right = tl.load(b + k[:, None] * b_down, (k[:, None] < depth) & (j < columns), 0.0)
        sums = tl.dot(left, right, sums)
    at, inside = matrix * rows * columns + i * columns + j, (i < rows) & (j < columns)
    added = tl.load(c + at, inside & (beta != 0.0), 0.0)
    tl.store(d + at, alpha * sums + beta * added, inside)


def product(
    a: Tensor, b: Tensor, alpha: float = 1, beta: float = 0, c: Tensor | None = None
) -> Tensor:
    (count, rows, depth), columns = a.shape, b.shape[-1]
    d = a.new_empty(count, rows, columns)
    grid = triton.cdiv(rows, TILE), triton.cdiv(columns, TILE), count
    sizes = rows, columns, depth, *b.stride()[1:], TILE, DEPTH
    _product[grid](a, b, d if c is None else c, d, float(alpha), float(beta), *sizes, num_warps=8)
    return d


def newton_schulz(directions: Tensor) -> Tensor:
    """Keller Jordan's five steps, in f16."""
    is_tall = directions.shape[1] > directions.shape[2]
    x = directions.mT if is_tall else directions
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x = (x / norms.clamp_min(1e-7)).half().contiguous()
    for _ in range(5):
        gram = product(x, x.mT)
        x = product(product(gram, gram, 2.0315, -4.7750, gram), x, 1, 3.4445, x)
    return x.mT if is_tall else x


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("Triton needs a GPU")
    shapes = [(24, 768, 3072), (8, 4096, 1024), (256, 128, 512)]
    out = sys.argv[1] if sys.argv[1:] else None
    orthostep.compare_orthogonalizer(newton_schulz, shapes, preset="keller", out=out)

    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Linear(512, 256)).cuda()
    optimizer, x = (
        orthostep.Muon(model, 0.01, orthogonalizer=newton_schulz),
        torch.randn(64, 256).cuda(),
    )
    for step in range(21):
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
