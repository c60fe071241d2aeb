"""Time for all the matrix products of one SmolLM2-135M pass in float32, by number of rows.

python benchmarks/matrix_products.py
"""

import time
from collections.abc import Callable
from statistics import median

import torch

from hpu_specdec.devices.cpu.linear import PanelLinear
from hpu_specdec.devices.layers import FP8Linear, linear_of
from hpu_specdec.ops.fp8 import quantise

SHAPES = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30 + [(49152, 576)]
ROWS = (1, 2, 4, 8, 16, 32, 256)
REPEATS = 5


def onednn(weight: torch.Tensor) -> Callable:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


# Each makes a layer of a weight [out, in].
LAYERS: dict[str, Callable] = {
    "`F.linear`": linear_of,
    "packed oneDNN": onednn,
    "ours": PanelLinear,
    "ours, stored in bfloat16": lambda weight: PanelLinear(weight.bfloat16().float()),
    "ours, stored in FP8": lambda weight: PanelLinear.of_fp8(FP8Linear(*quantise(weight))),
    "ours, a head's in int8": lambda weight: PanelLinear.of_head(linear_of(weight)),
}


def milliseconds(layers: list[Callable], rows: int) -> float:
    inputs, times = {size: torch.randn(rows, size) for _, size in SHAPES}, []
    for _ in range(REPEATS):
        began = time.perf_counter()
        for layer, (_, size) in zip(layers, SHAPES, strict=True):
            layer(inputs[size])
        times.append(time.perf_counter() - began)
    return median(times) * 1000


@torch.inference_mode()
def main() -> None:
    weights = list(map(torch.randn, SHAPES))
    read = milliseconds([lambda _, weight=weight: weight.sum() for weight in weights], 1)
    print(f"As multiples of reading the float32 weights once, which takes {read:.0f} ms.\n")
    print("| Rows | " + " | ".join(map(str, ROWS)) + " |\n" + "|---" * (len(ROWS) + 1) + "|")
    for name, make in LAYERS.items():
        layers = list(map(make, weights))
        ratios = (f"{milliseconds(layers, rows) / read:.2f}" for rows in ROWS)
        print(f"| {name} | " + " | ".join(ratios) + " |")


if __name__ == "__main__":
    main()
