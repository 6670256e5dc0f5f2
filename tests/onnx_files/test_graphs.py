"""Sizes, control flow, functions and recognised patterns."""

import numpy as np
import onnx
import pytest
import torch

import tensmith
from onnx_files.making import assert_same, check, expected, normal, parsed
from tensmith import TensmithError

SHAPES = """g (float[B, L, 6] x) => (y) {
    s = Shape(x)  two = Slice(s, zero, second)  new = Concat<axis=0>(two, rest)  y = Reshape(x, new)
}"""
SHAPE_CONSTANTS = {"zero": np.array([0]), "second": np.array([2]), "rest": np.array([-1, 3])}


def test_shape_arithmetic_costs_nothing_and_serves_all_sizes(tmp_path):
    compiled = check(
        parsed(SHAPES, **SHAPE_CONSTANTS), {"x": normal(1, 1, 6)}, {"x": normal(3, 9, 6)}
    )
    assert len(compiled._builds) == len(compiled.plan) == 1
    compiled.save(tmp_path / "m.tsm")
    assert tensmith.load(tmp_path / "m.tsm")(x=normal(2, 7, 6)).shape == (2, 7, 2, 3)


def test_sizes_that_were_not_assumed_get_a_build_and_a_file_refuses_them(tmp_path):
    model = parsed("g (float[A, N] a, float[?, N] b) => (y) { y = Add(a, b) }")
    shapes = [((3, 4), (3, 4)), ((3, 4), (1, 4)), ((2, 1), (2, 5)), ((0, 4), (0, 4))]
    compiled = check(model, *({"a": normal(*a), "b": normal(*b)} for a, b in shapes))
    compiled.save(tmp_path / "m.tsm")
    with pytest.raises(TensmithError, match=r"onnx\.Add in y was not compiled for these sizes"):
        tensmith.load(tmp_path / "m.tsm")(normal(3, 4), normal(1, 4))
    with pytest.raises(TensmithError, match="the sizes 3 and 2 must be equal"):
        compiled(normal(3, 4), normal(2, 4))


def test_an_input_that_holds_axes_is_specialised_on(tmp_path):
    model = parsed("g (float[A, B] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }")
    with pytest.raises(TensmithError, match="needs the values of 'axes'"):
        tensmith.compile(model).save(tmp_path / "m.tsm")
    feeds = [{"x": normal(n, 3), "axes": np.array([axis])} for n in (2, 5) for axis in (0, 1)]
    compiled = check(model, *feeds)
    assert len(compiled._builds) == 2
    compiled.save(tmp_path / "m.tsm")
    with pytest.raises(TensmithError, match=r"'axes' was fixed at \[0\]"):
        tensmith.load(tmp_path / "m.tsm")(**feeds[1])


def test_an_input_that_holds_a_length_stays_symbolic_until_it_is_negative():
    model = parsed(
        "g (float[N] x, int64[1] n) => (y) { y = Slice(x, zero, n) }", zero=np.array([0])
    )
    feeds = [{"x": normal(6), "n": np.array([n])} for n in (2, 0, 5, 99, -2, 2**63 - 1)]
    assert len(check(model, *feeds[:4])._builds) == 1
    check(model, *feeds)


@pytest.mark.parametrize("kind, dtype", [("float", np.float32), ("int64", np.int64)])
@pytest.mark.sample(1)
def test_small_data_is_not_specialised_on(kind, dtype):
    model = parsed(f"g ({kind}[4] x) => (y, z) {{ y = NonZero(x)  z = Unique(x) }}")
    feeds = [{"x": np.array(x, dtype)} for x in ([0, 1, 0, 2], [3, 3, 3, 3], [0, 0, 0, 0])]
    assert len(check(model, *feeds)._builds) == 1


def test_chosen_outputs_prune_and_chosen_shapes_fix():
    model = parsed("g (float[N] x) => (y) { inner = Neg(x)  y = own.Unknown(inner) }")
    compiled = tensmith.compile(model, outputs=["inner"], input_shapes={"x": (2,)})
    assert compiled(np.ones(2, np.float32)).tolist() == [-1, -1]
    assert compiled.compiled.artifact().entries["forward"].signature.inputs[0].shape == (2,)
    with pytest.raises(TensmithError, match="no tensor 'outer'"):
        tensmith.compile(model, outputs=["outer"])


def test_an_input_with_a_default_may_be_given():
    model = parsed("g (float[2] x, float[2] w) => (y) { y = Mul(x, w) }", w=normal(2, seed=1))
    check(model, {"x": normal(2)}, {"x": normal(2), "w": normal(2, seed=2)}, {"x": normal(2)})


BRANCH = """g (float[N, 3] x) => (y) {
    total = ReduceSum<keepdims=0>(x)  flag = Greater(total, zero)
    y = If(flag) <then_branch = a () => (p) { p = MatMul(x, w) },
        else_branch = b () => (q) { q = Neg(x) }>
}"""
BY_SIZE = """g (float[N, 3] x) => (y) {
    n = Shape<end=1>(x)  flag = Equal(n, one)
    y = If(flag) <then_branch = a () => (p) { p = Squeeze(x) },
        else_branch = b () => (q) { q = Neg(x) }>
}"""
UNEVEN = """g (float[N, 3] x) => (y) {
    total = ReduceSum<keepdims=0>(x)  flag = Greater(total, zero)
    y = If(flag) <then_branch = a () => (p) { p = Concat<axis=0>(x, x) },
        else_branch = b () => (q) { high = Greater(start, total)  q = Compress<axis=1>(x, high) }>
}"""
WHILE = """g (float[N, 3] x) => (y) {
    y = Loop(most, yes, x) <body = b (int64 i, bool c, old) => (bool go, new) {
        new = Add(old, old)  size = ReduceL1<keepdims=0>(new)  go = Less(size, limit)
    }>
}"""
ROWS = """g (float[N, 3] x) => (y, rows) {
    s = Shape<end=1>(x)  n = Squeeze(s)
    y, rows = Loop(n, yes, start) <body = b (int64 i, bool c, old) => (bool go, new, row) {
        row = Gather(x, i)  new = Add(old, row)  go = Identity(c)
    }>
}"""
EARLY = """g (float[N, 3] x) => (y, same, rows) {
    sum = ReduceL1<keepdims=0>(x)  count = Cast<to=7>(sum)  cap = Add(count, most)
    y, same, rows = Loop(cap, yes, x, w)
    <body = b (int64 i, bool c, old, matrix) => (bool go, new, kept, row) {
        new = MatMul(old, matrix)  kept = Identity(matrix)  row = Neg(old)
        size = ReduceL1<keepdims=0>(new)  go = Less(size, limit)
    }>
}"""
GROWING = """g (float[N, 3] x) => (y) {
    empty = SequenceEmpty()
    each = Loop(most, yes, empty)
    <body = b (int64 i, bool c, seq(float) old) => (bool go, seq(float) new) {
        k = Cast<to=1>(i)  item = Mul(x, k)  new = SequenceInsert(old, item)  go = Identity(c)
    }>
    y = ConcatFromSequence<axis=1>(each)
}"""
SCAN = """g (float[N, 3] x) => (y, rows) {
    y, rows = Scan(start, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
        body = b (old, row) => (new, shown) { new = Add(old, row)  shown = Sin(new) }>
}"""
FUNCTIONS = """g (float[N, 3] x) => (y) { a = own.Twice<slope=0.5>(x)  y = own.Twice(a) }
<domain: "own", opset_import: ["": 18]>
Twice <slope: float = 0.25> (v) => (r) { t = LeakyRelu<alpha: float = @slope>(v)  r = Add(t, t) }"""
CONSTANTS = {"zero": np.float32(0), "limit": np.float32(40), "w": normal(3, 3), "start": normal(3)}
CONSTANTS |= {"most": np.int64(5), "yes": np.True_, "one": np.array([1])}


@pytest.mark.parametrize(
    "text, builds",
    [
        (BRANCH, 1),
        (BY_SIZE, 2),
        (UNEVEN, 1),
        (WHILE, 1),
        (ROWS, 1),
        (EARLY, 1),
        (GROWING, 1),
        (SCAN, 1),
        (FUNCTIONS, 1),
    ],
    ids=["branch", "by size", "uneven", "while", "rows", "early", "growing", "scan", "functions"],
)
def test_control_flow(text, builds):
    feeds = [{"x": x} for x in (normal(4, 3), -normal(4, 3), normal(1, 3) / 99, normal(9, 3))]
    assert len(check(parsed(text, **CONSTANTS), *feeds)._builds) == builds


ATTENTION = """g (float[B, 2, L, 8] x, float[B, 1, 1, L] mask) => (y) {
    k = Transpose<perm=[0, 1, 3, 2]>(x)  s = MatMul(x, k)  t = Div(s, root)  u = Add(t, mask)
    p = Softmax(u)  y = MatMul(p, x)
}"""


@pytest.mark.parametrize(
    "masking",
    [
        "u = Add(t, mask)",
        "hidden = Less(mask, root)  u = Where(hidden, lowest, t)",
        "u = Identity(t)",
        "biased = Add(mask, t)  u = Add(biased, mask)",
    ],
)
@pytest.mark.sample(2)
def test_spelled_out_attention_is_one_kernel(masking):
    feeds = [{"x": normal(b, 2, n, 8), "mask": normal(b, 1, 1, n)} for b, n in ((1, 5), (2, 33))]
    constants = {"root": np.float32(0.9), "lowest": np.finfo(np.float32).min}
    compiled = check(parsed(ATTENTION.replace("u = Add(t, mask)", masking), **constants), *feeds)
    assert [step.name for step in compiled.plan if "attention" in step.name]


def test_the_exported_phase_of_a_spectrum_is_pytorchs_at_exact_zeros():
    text = """g (float[2, 4, 1] signal) => (angle) {
        z = DFT<onesided=1>(signal)  x, y = Split<axis=2, num_outputs=2>(z)
        r = Div(y, x)  a = Atan(r)  is_up = Greater(y, zero)  above = Add(a, pi)  below = Sub(a, pi)
        turned = Where(is_up, above, below)  is_left = Less(x, zero)
        angle = Where(is_left, turned, a)
    }"""
    compiled = tensmith.compile(parsed(text, zero=np.float32(0), pi=np.float32(np.pi)))
    signal = np.float32([[0, 0, 0, 0], [-3, 1, -1, 2]])[..., None]
    assert_same([compiled(signal)], [torch.fft.rfft(torch.tensor(signal), dim=1).angle().numpy()])


def test_float16_is_stored_in_two_bytes(tmp_path):
    weights, x = normal(256, 256).astype(np.float16), normal(3, 256).astype(np.float16)
    model = parsed("g (float16[N, 256] x) => (y) { t = MatMul(x, w)  y = Tanh(t) }", w=weights)
    compiled = tensmith.compile(model)
    assert_same([compiled(x)], expected(model, {"x": x}), 1e-3)
    assert compiled.compiled.artifact().weights.size == weights.nbytes


def test_nodes_in_any_order():
    model = parsed("g (float[2] x) => (y) { y = Exp(t)  t = Neg(x) }")
    assert_same([tensmith.compile(model)(normal(2))], [np.exp(-normal(2))])


def test_random_numbers_follow_the_shape():
    model = parsed("g (float[N] x) => (y) { y = RandomNormalLike<mean=3.0, scale=2.0>(x) }")
    compiled = tensmith.compile(model)
    a, b = (compiled(normal(20_000)) for _ in "ab")
    assert abs(a.mean() - 3) < 0.1 and abs(a.std() - 2) < 0.1 and (a != b).any()


def test_verify_names_the_first_tensor_to_differ(monkeypatch):
    from tensmith.graph import ops

    model = parsed("g (float[N, 3] x) => (y) { t = MatMul(x, w)  y = Neg(t) }", w=normal(3, 3))
    assert tensmith.verify(model, normal(2, 3))
    monkeypatch.setattr(ops.MatMul, "evaluate", lambda self, resolve, a, b: a @ b + 1)
    assert tensmith.verify(model, normal(2, 3)).first_divergence == "t"


def test_external_data(tmp_path):
    model = parsed("g (float[N, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    check(tmp_path / "m.onnx", {"x": normal(2, 64)})
