import pickle

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm_builder.model.quantized import ELEMENTS

RNG = np.random.default_rng(0)
CODES, SCALE = RNG.integers(0, 16, (20, 70), np.uint8), RNG.random((20, 3), np.float32)
PACKED = CODES[:, 0::2] | CODES[:, 1::2] << 4
WEIGHTS = CODES * np.repeat(SCALE, 32, 1)[:, :70]
GGUF_TYPES = ["Q4_0", "Q4_1", "Q8_0", "IQ4_NL", "MXFP4", "Q4_K", "Q5_K", "Q6_K"]


def uint4(codes=PACKED, scale=SCALE, **keywords):
    return ag.Quantized(codes, scale, **{"element": "uint4", "block": 32} | keywords)


@pytest.mark.parametrize(
    "made",
    [
        lambda: uint4(),
        lambda: uint4(CODES),
        lambda: uint4(CODES.astype(np.int64), SCALE.astype(">f8"), block=(1, 32)),
        lambda: uint4(CODES.astype(ml_dtypes.uint4), element=ml_dtypes.uint4),
        lambda: uint4(np.pad(PACKED, [(0, 0), (0, 1)]).view(np.int32), shape=(20, 70), element="UINT4"),
        lambda: uint4(np.asfortranarray(PACKED), SCALE.tolist(), zero=0),
        lambda: uint4(element=range(16)),
        lambda: pickle.loads(pickle.dumps(uint4().T)).T,
        lambda: ag.Quantized(**uint4().arguments()),
    ],
)
def test_each_way_to_give_the_same_codes(made):
    np.testing.assert_array_equal(made().dequantize(), WEIGHTS)


@pytest.mark.parametrize(("element", "dtype"), [("int4", "i1"), ("int4", "i8"), ("int8", "i8")])
@pytest.mark.parametrize("scale", [1.0, np.ones(20)])
def test_signed_values_with_one_scale_a_row_are_one_code_each(element, dtype, scale):
    values = CODES.astype(dtype) - 8
    np.testing.assert_array_equal(ag.Quantized(values, scale, element=element, block=None).dequantize(), values)


def test_signed_codes_may_be_given_as_their_bits():
    values = CODES.astype(int) - 8
    found = uint4((values & 15).astype("u1"), np.ones((20, 3)), element="int4", shape=(20, 70))
    np.testing.assert_array_equal(found.dequantize(), values)


def test_every_factor_and_a_stack_survive_a_pickle(device):
    codes, g_idx = RNG.integers(-8, 8, (2, 5, 37), np.int8), RNG.permuted(np.tile(np.arange(37) // 16, (2, 1)), axis=1)
    scale, zero, offset = RNG.integers(1, 9, (3, 2, 3, 3)).astype(np.float16) / 4
    options = {"zero": zero, "offset": offset, "global_scale": [2, -3], "g_idx": g_idx}
    q = ag.pack(ag.Quantized(codes, scale, element="int4", block=(2, 16), **options), device)
    at = np.arange(2)[:, None, None], np.arange(5)[:, None] // 2, g_idx[:, None]
    expected = (codes - zero[at]) * scale[at] * np.array([2, -3])[:, None, None] + offset[at]
    assert (q.shape, q.T.shape, q.device) == ((2, 5, 37), (2, 37, 5), device)
    np.testing.assert_array_equal(np.asarray(q.T.dequantize()), expected.swapaxes(1, 2))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(q)).dequantize(), expected)


def test_a_pickle_of_format_1_opens():
    def array(dtype, *values):
        return {"dtype": dtype, "shape": (1, len(values)), "data": np.array(values, dtype).tobytes()}

    arguments = {"codes": array("uint8", 0xF1), "scale": array("float32", 0.5), "element": "int4", "block": (1, None)}
    q = object.__new__(ag.Quantized)
    q.__setstate__({"format": 1, "turned": True, "arguments": arguments | {"shape": (1, 2)}})
    assert q.dequantize().tolist() == [[0.5], [-0.5]]
    with pytest.raises(ag.ArgumentError, match="format 2"):
        q.__setstate__({"format": 2})


def test_the_extreme_scales_of_e8m0():
    q = ag.Quantized(np.full((3, 16), 0x22, np.uint8), np.uint8([[0], [254], [255]]), element="e2m1", block=32)
    np.testing.assert_array_equal(q.dequantize()[:, 0], np.float32([2.0**-127, 2.0**127, np.nan]))


def test_the_source_may_change_afterwards():
    codes = PACKED.copy()
    q = uint4(codes)
    codes[...] = 0
    np.testing.assert_array_equal(q.dequantize(), WEIGHTS)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_gguf(name):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[name]
    data = RNG.integers(
        0, 256, (2, 32, 2048 // gguf.GGML_QUANT_SIZES[kind][0], gguf.GGML_QUANT_SIZES[kind][1]), np.uint8
    )
    for at in {"Q6_K": [209], "MXFP4": [0], "Q4_1": [1, 3], "Q4_K": [1, 3], "Q5_K": [1, 3]}.get(name, [1]):
        data[..., at] &= 0xBF  # so that every scale is finite
    data = data.reshape(2, 32, -1)
    data.flags.writeable = False
    q = ag.Quantized.from_gguf(data, kind)
    np.testing.assert_array_equal(q.dequantize(), gguf.quants.dequantize(data, kind))
    assert q.nbytes / data.nbytes == pytest.approx({"Q4_K": 1.33, "Q5_K": 1.82, "Q6_K": 1.52}.get(name, 1), abs=0.01)
    assert ag.Quantized.from_gguf(data, name.lower()).nbytes == ag.Quantized.from_gguf(data, int(kind)).nbytes


def test_the_order_of_awqs_nibbles():
    q = ag.Quantized.from_awq(np.int32([[0x75316420]]), np.int32([[0x00000010]]), np.ones((1, 8), np.float16))
    assert q.dequantize()[:, 0].tolist() == [0, 1, 1, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(("version", "zeros"), [(1, [0, 8, 1]), (2, [15, 7, 0])])
def test_the_zeros_of_gptq(version, zeros):
    q = ag.Quantized.from_gptq(
        np.full((1, 3), 0x76543210, np.int32), np.int32([[0x07F]]), np.ones((1, 3)), version=version
    )
    np.testing.assert_array_equal(q.dequantize(), np.arange(8) - np.array(zeros)[:, None])


GPTQ = {"qweight": np.ones((64, 256), "i4"), "qzeros": np.ones((4, 32), "i4"), "scales": np.ones((4, 256), "f2")}


def gptq(**changes):
    return ag.Quantized.from_gptq(**GPTQ | changes)


def test_gptq_keeps_its_size():
    g_idx = RNG.permutation(np.arange(512, dtype=np.int32) // 128)
    assert gptq(g_idx=g_idx).nbytes < 1.1 * (g_idx.nbytes + sum(each.nbytes for each in GPTQ.values()))


@pytest.mark.parametrize(
    ("made", "error", "message"),
    [
        (lambda: uint4(scale=SCALE[:, :2]), ag.ShapeError, "rows have 70 codes, which scale does not fit"),
        (lambda: uint4(scale=SCALE[:, :1]), ag.ShapeError, r"scale has shape \(20, 1\).*need \(20, 3\)"),
        (lambda: uint4(zero=SCALE.T), ag.ShapeError, "zero has shape.*transpose"),
        (lambda: uint4(block=10), ag.ShapeError, r"need \(20, 7\)"),
        (lambda: uint4(block=0), ag.ArgumentError, "block must be"),
        (lambda: uint4(block=32.0), ag.ArgumentError, "block must be"),
        (lambda: uint4(element="int3"), ag.ArgumentError, "no element 'int3'"),
        (lambda: uint4(element=range(15)), ag.ShapeError, "16 real values"),
        (lambda: uint4(WEIGHTS), ag.ArgumentTypeError, "codes is float32"),
        (lambda: uint4(PACKED[0]), ag.ShapeError, "codes has shape"),
        (lambda: uint4(None), ag.ArgumentTypeError, "codes cannot be used"),
        (lambda: uint4(scale=SCALE.astype(np.uint8)), ag.ArgumentTypeError, "scale is uint8"),
        (lambda: uint4(global_scale=[1, 2]), ag.ShapeError, "global_scale has shape"),
        (lambda: uint4(shape=(20, 71)), ag.ShapeError, "shape is"),
        (lambda: gptq(g_idx=np.arange(512)), ag.OutOfRangeError, "g_idx holds 4"),
        (lambda: gptq(g_idx=np.zeros(512, int)), ag.ArgumentError, "g_idx must give each block 128"),
        (lambda: gptq(g_idx=np.zeros(511, int)), ag.ShapeError, "g_idx has shape"),
        (lambda: gptq(g_idx=np.zeros(512)), ag.ArgumentTypeError, "g_idx is float64"),
        (lambda: gptq(bits=8), ag.ShapeError, r"qzeros has shape \(4, 32\).*\(4, 64\)"),
        (lambda: uint4(CODES + 1), ag.ShapeError, "codes holds 16, which is no uint4"),
        (lambda: uint4(CODES.astype("i1") - 8, shape=(20, 70)), ag.ShapeError, "codes holds -8"),
        (lambda: gptq(block=64), ag.ShapeError, "block is 64, but scales has 4 blocks"),
        (lambda: gptq(qweight=GPTQ["qweight"][:60]), ag.ShapeError, "may be 120 or 128; pass"),
        (lambda: gptq(bits=3), ag.ArgumentError, "bits must be"),
        (lambda: gptq(version=0), ag.ArgumentError, "version must be"),
        (lambda: gptq(scales=GPTQ["scales"].T), ag.ShapeError, "scales has shape"),
        (lambda: gptq(qweight=np.ones((64, 256))), ag.ArgumentTypeError, "qweight is float64"),
        (lambda: ag.Quantized.from_awq(**GPTQ), ag.ShapeError, "scales has shape"),
        (lambda: ag.Quantized.from_gguf(np.zeros((4, 143), "u1"), "Q4_K"), ag.ShapeError, "data has.*144 bytes"),
        (lambda: ag.Quantized.from_gguf(bytes(144), "Q4_K"), ag.ShapeError, "data has shape"),
        (lambda: ag.Quantized.from_gguf(np.zeros((4, 144), "u1"), "Q2_K"), ag.ArgumentError, "type is 'Q2_K'"),
    ],
)
def test_bad_arrays(made, error, message):
    with pytest.raises(error, match=message):
        made()


def test_the_table_of_e2m1_is_that_of_ml_dtypes():
    assert ELEMENTS["e2m1"].table == tuple(np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).tolist())
