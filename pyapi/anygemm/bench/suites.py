"""The named suites of workloads. Each has one list for a GPU and one for a CPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from anygemm import Config
from anygemm_builder.model.dtypes import BF16, C64, C128, E4M3, F16, F32, F64, I8, DType
from anygemm_builder.model.shapes import round_up

from . import architectures
from .contest import Workload
from .convolution import Filter, Layer, Photograph
from .fused import Gated
from .grouped import Experts, Ragged, Routed
from .nearest import Search
from .products import EPILOGUES, LAYOUTS, Product
from .quantized import QuantizedProduct

_ALIGNED = (
    *((side, side, side) for side in (1024, 2048, 4096, 8192)),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (1, 4096, 4096),
    (16, 14336, 4096),
    (128, 4096, 4096),
    (256, 256, 65536),
    (8192, 8192, 128),
)


def _cube(side: int, dtype: DType, layout: str = "nt") -> Product:
    return Product(side, side, side, dtype, layout)


def _squares(gpu: bool) -> Sequence[Workload]:
    if gpu:
        return [_cube(side, BF16) for side in (4096, 8192)] + [_cube(4096, F32, layout) for layout in ("nn", "nt")]
    cases = product((F32, F64), ("nn", "nt", "tn"), (512, 1024, 2048, 4096))
    return [_cube(side, dtype, layout) for dtype, layout, side in cases]


def _shapes(gpu: bool) -> Sequence[Workload]:
    if gpu:
        return [Product(*shape, dtype, layout) for dtype, layout, shape in product((BF16, F16), ("nt", "nn"), _ALIGNED)]
    shapes = ((1, 4096, 4096), (16, 4096, 4096), (4096, 16, 4096), (64, 64, 65536))
    skinny = [Product(*shape, dtype, layout) for dtype, layout, shape in product((F32, F64), ("nn", "nt"), shapes)]
    return [*skinny, *(Product(32, 32, 32, dtype, batch=4096) for dtype in (F32, F64))]


def _types(gpu: bool) -> Sequence[Workload]:
    if not gpu:
        shapes = (*((side,) * 3 for side in (512, 1024, 2048, 4096)), (1, 4096, 4096), (128, 4096, 4096))
        narrow = [Product(*shape, dtype, layout) for dtype, layout, shape in product((BF16, I8), ("nn", "nt"), shapes)]
        return [*narrow, _cube(1024, F16), *(_cube(side, dtype) for dtype, side in product((C64, C128), (256, 1024)))]
    return [
        *(_cube(4096, dtype) for dtype in (E4M3, I8, F64)),
        *(replace(_cube(4096, F32), precision=precision) for precision in ("tf32", "tf32x3")),
        *(replace(_cube(4096, BF16), config=Config(mainloop=name)) for name in ("sm80", "universal")),
    ]


def _odd(gpu: bool) -> Sequence[Workload]:
    shapes = ((4097, 4095, 4093), (2048, 50257, 768)) if gpu else ((1025, 1023, 1021), (256, 50257, 768))
    return [Product(*shape, BF16 if gpu else F32, layout) for shape, layout in product(shapes, ("nt", "nn"))]


def _epilogues(gpu: bool) -> Sequence[Workload]:
    base = Product(8192, 4096, 1024, BF16, "nt") if gpu else Product(4096, 2048, 256, F32, "nt")
    return [replace(base, epilogue=epilogue) for epilogue in (None, *EPILOGUES)]


def _random(gpu: bool) -> Sequence[Workload]:
    """Draws extents that are multiples of 8, spread evenly on a logarithmic scale from 16 up."""
    generator = np.random.default_rng(2026)
    shapes = 8 * np.rint(np.exp2(generator.uniform(4, 14 if gpu else 12, (40, 3))) / 8).astype(int)
    types = (BF16, BF16) if gpu else (F32, F64)
    return [Product(m, n, k, types[i // 2 % 2], ("nt", "nn")[i % 2]) for i, (m, n, k) in enumerate(shapes.tolist())]


def _layers(gpu: bool) -> Sequence[Workload]:
    return list(architectures.linear_layers(BF16 if gpu else F32, (200, 5000) if gpu else (16, 256), seed=2027))


def _every_kind(dtypes: Sequence[DType], gpu: bool) -> Sequence[Workload]:
    """Draws four products of each kind for each type. A kind is a range for each of M, N and K, as powers of two."""
    kinds = {
        "matrix-vector": ((0, 0), (10, 13), (10, 13)),
        "vector-matrix": ((10, 13), (0, 0), (10, 13)),
        "small": ((5, 9), (5, 9), (5, 9)),
        "tall": ((14, 18), (4, 7), (4, 8)),
        "long K": ((4, 8), (4, 8), (14, 17)),
        "large": ((10, 12), (10, 12), (10, 12)),
    }
    generator, found = np.random.default_rng(2028), []
    for dtype, kind, layout in product(dtypes, kinds.values(), LAYOUTS):
        extents = [round(2 ** (generator.uniform(*powers) * (1 if gpu else 0.85))) for powers in kind]
        m, n, k = (round_up(x, 8) if x > 1 and layout in ("nn", "nt") else x for x in extents)
        found.append(Product(m, n, k, dtype, layout))
    return found


def _networks(channels_first: bool, gpu: bool) -> Sequence[Workload]:
    networks = architectures.resnet50, architectures.mobilenet_v2, architectures.grouped_layers
    layers = (each for network in networks for each in (network(64, BF16) if gpu else network(2, F32)))
    return [replace(each, channels_first=channels_first) for each in dict.fromkeys(layers)]


def _gram(gpu: bool) -> Sequence[Workload]:
    if gpu:
        cases = product((BF16, F32, F64), ((4096, 4096), (6000, 3000), (2048, 16384)), ("tn", "nt"))
    else:
        cases = product((F32, F64), ((1024, 1024), (256, 50_000), (2048, 256)), ("tn", "nt"))
    return [Product(n, n, k, dtype, layout, gram=True) for dtype, (n, k), layout in cases]


def _calls(gpu: bool) -> Sequence[Workload]:
    if gpu:
        return [Product(64, 64, 64, BF16, call=call) for call in ("gemm", "plan")]
    cubes = [Product(side, side, side, F32, call="gemm") for side in (8, 32, 64, 100, 200)]
    rows = [Product(1, 768, 768, F32, layout, call="gemm") for layout in ("nn", "nt")]
    return [*cubes, *rows, Product(64, 64, 64, F32, call="plan")]


def _grouped(gpu: bool) -> Sequence[Workload]:
    ragged = Ragged(1000, 1024, BF16) if gpu else Ragged(1000, 256, F32)
    adding = replace(ragged, scatter_add=True)
    experts = Experts(16, 1024, 2048, 4096, BF16) if gpu else Experts(16, 128, 512, 1024, F32)
    return [ragged, adding, experts]


def _groups(gpu: bool) -> Sequence[Workload]:
    dtype, most = (BF16, 256) if gpu else (F32, 128)
    tasks: list[Ragged | Routed] = [Ragged(count, most, dtype, scatter_add=True) for count in (1000, 10000)]
    if gpu:
        tasks += [Routed(64, 32768, 8192, 2048, 1024, dtype, crowding=share) for share in (0, 0.25)]
    flags = [False, True] if gpu else [False]
    return [replace(each, deterministic=flag) for each in tasks for flag in flags]


def _nearest(gpu: bool) -> Sequence[Workload]:
    many, dtype = (10**6, F16) if gpu else (200_000, F32)
    extremes = [Search(many, 8, 128, dtype), Search(1, many, 128, dtype)]
    if not gpu:
        return [Search(100_000, 1024, 128, F32), Search(many, 1024, 32, F32), *extremes]
    usual = Search(many, 1024, 128, F32)
    return [replace(usual, dtype=F16), usual, replace(usual, precision="tf32x3"), *extremes]


def _neighbours(gpu: bool) -> Sequence[Workload]:
    base = Search(16384, 100_000, 128, F16) if gpu else Search(2048, 100_000, 128, F32)
    several = [replace(base, neighbours=k, worst_first=flag) for k, flag in product((10, 100), (False, True))]
    one_query = [replace(base, m=1, n=10**6, neighbours=k, packed=True) for k in (10, 100)]
    return [base, *several, *one_query, replace(base, m=1024, neighbours=1024)]


def _gated(gpu: bool) -> Sequence[Workload]:
    if gpu:
        return [Gated(8192, 14336, 4096, BF16), Gated(16384, 2048, 1024, BF16)]
    return [Gated(512, 2048, 1024, F32), Gated(1, 4096, 2048, F32)]


def _convolutions(gpu: bool) -> Sequence[Workload]:
    images, dtype = (64, BF16) if gpu else (8, F32)
    return [
        *(Filter(4096, taps, F32) for taps in ((1, 17), (17, 1), (5, 5))),
        *([Photograph(4096)] if gpu else [Photograph(4096), Photograph(4096, "cv2")]),
        *(Layer(images, side, channels, channels, 3, dtype) for side, channels in ((56, 64), (28, 128), (14, 256))),
        Layer(images, 224, 3, 64, 7, dtype, stride=2),
        Layer(images, 56, 128, 128, 3, dtype, groups=128),
    ]


def _quantized(gpu: bool) -> Sequence[Workload]:
    if not gpu:
        cases = product((32, 128), ("ieee", "int8"), (1, 16, 512))
        return [QuantizedProduct(m, 11008, 4096, F32, "int4", block, precision) for block, precision, m in cases]
    return [
        *(QuantizedProduct(m, 8192, 8192, BF16, "int4", 128) for m in (1, 16, 64, 256, 4096)),
        QuantizedProduct(1, 2304, 768, BF16, "int4", 128),
        *(QuantizedProduct(1, 8192, 8192, BF16, format) for format in ("int8", "e4m3fn", "nf4", "mxfp4")),
        QuantizedProduct(4096, 7168, 4096, BF16, "e4m3fn", 128, both=True),
        QuantizedProduct(4096, 7168, 4096, BF16, "int8", both=True),
    ]


SUITES: dict[str, Callable[[bool], Sequence[Workload]]] = {
    "quick": lambda gpu: [_cube(side, BF16 if gpu else F32, "nn") for side in ((2048, 4096) if gpu else (1024, 2048))],
    "squares": _squares,
    "shapes": _shapes,
    "types": _types,
    "odd": _odd,
    "epilogues": _epilogues,
    "random": _random,
    "layers": _layers,
    "floats": partial(_every_kind, (F32, F64)),
    "complex": partial(_every_kind, (C64, C128)),
    "grouped": _grouped,
    "groups": _groups,
    "nearest": _nearest,
    "neighbours": _neighbours,
    "gated": _gated,
    "conv": _convolutions,
    "networks": partial(_networks, False),
    "networks_first": partial(_networks, True),
    "gram": _gram,
    "quantized": _quantized,
    "calls": _calls,
}


def suite(name: str, kind: str) -> Sequence[Workload]:
    """Returns a suite's workloads for a "cpu" or a "gpu"."""
    return SUITES[name](kind == "gpu")
