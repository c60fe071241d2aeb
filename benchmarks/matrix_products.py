"""Time for all the matrix products of one SmolLM2-135M pass in float32, by number of rows.

python benchmarks/matrix_products.py
"""

import time
from collections.abc import Callable
from statistics import median

import torch

from hpu_specdec.devices.cpu.linear import linear, pack

SHAPES = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30 + [(49152, 576)]
ROWS = (1, 2, 4, 16, 32)
REPEATS = 7

# Each takes the input [rows, in], the weight [out, in] and its packed form.
KERNELS: dict[str, Callable] = {
    "`F.linear`": lambda x, weight, _: torch.nn.functional.linear(x, weight),
    "packed oneDNN": lambda x, _, packed: torch.ops.mkldnn._linear_pointwise(
        x, packed, None, "none", [], ""
    ),
    "ours": lambda x, weight, packed: linear(x, weight, packed, None),
}


def main() -> None:
    weights = [(weight, pack(weight)) for weight in map(torch.randn, SHAPES)]

    def milliseconds(kernel: Callable, rows: int) -> float:
        inputs = {size: torch.randn(rows, size) for _, size in SHAPES}
        times = []
        for _ in range(REPEATS):
            began = time.perf_counter()
            for weight, packed in weights:
                kernel(inputs[weight.shape[1]], weight, packed)
            times.append(time.perf_counter() - began)
        return median(times) * 1000

    read = milliseconds(lambda _, weight, __: weight.sum(), 1)
    print(f"As multiples of reading the weights once, which takes {read:.0f} ms.\n")
    print("| Rows | " + " | ".join(map(str, ROWS)) + " |\n" + "|---" * (len(ROWS) + 1) + "|")
    for name, kernel in KERNELS.items():
        ratios = (f"{milliseconds(kernel, rows) / read:.1f}" for rows in ROWS)
        print(f"| {name} | " + " | ".join(ratios) + " |")


if __name__ == "__main__":
    main()
