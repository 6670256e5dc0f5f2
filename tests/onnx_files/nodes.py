"""ONNX's own node tests. As a program, it rewrites the list of those that are refused."""

import functools
import json
import re
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tensmith import TensmithError
from tensmith.compat import onnx_backend

GAPS = Path(__file__).with_name("gaps.json")
_OUT_OF_SCOPE = re.compile("training|adam|adagrad|momentum|gradient|bernoulli|image_decoder")
_PLAIN = {"BOOL", "FLOAT16", "FLOAT", "DOUBLE"} | {
    f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)
}
# These expect the very rounding errors of NumPy's float32, in results that are next to 0. They are
# counted as missed, and `test_nodes.py` holds them to float64.
ROUNDED = re.compile("test_(dft_inverse(_opset19)?|geglu(_approximate_none)?(_expanded)?)")


@functools.cache
def cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        everything = load_model_tests(kind="node")

    def is_plain(x):
        return TensorProto.DataType.Name(x.type.tensor_type.elem_type) in _PLAIN

    return {
        case.name: case
        for case in everything
        if all(map(is_plain, (*case.model.graph.input, *case.model.graph.output)))
        and not _OUT_OF_SCOPE.search(case.name)
    }


def arrays(values):
    return [
        numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for x in values
    ]


def judge(case, results):
    for got, wanted in zip(results, arrays(case.data_sets[0][1]), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), case.name
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, case.rtol, case.atol, err_msg=case.name)
        else:
            np.testing.assert_array_equal(got, wanted, case.name)


def refusal_of(name, is_dynamic=False):
    """None if the case is right. It raises if the case is wrong."""
    case, model = cases()[name], onnx.ModelProto()
    model.CopyFrom(case.model)
    for x in model.graph.input if is_dynamic else ():
        for extent in x.type.tensor_type.shape.dim:
            extent.Clear()
    try:
        results = onnx_backend.run_model(model, arrays(case.data_sets[0][0]))
    except TensmithError as error:
        if "has opset" in str(error):
            return "opsets before 7"
        return re.sub(r".*?(onnx\.|input '\w+': )", "", str(error).splitlines()[-1], count=1)
    if not ROUNDED.fullmatch(name):
        judge(case, results)
    return None


def known_gaps():
    return json.loads(GAPS.read_text())


def table(gaps):
    """The last part of docs/operators.md."""
    reasons = defaultdict(int)
    for reason in gaps["refused"].values():
        reasons[reason] += 1
    right = gaps["cases"] - len(gaps["refused"]) - gaps["rounded"]
    rows = "".join(f"| {reason} | {count} |\n" for reason, count in sorted(reasons.items()))
    return f"""
## ONNX's node tests

onnx {gaps["onnx"]} has {gaps["cases"]:,} cases on plain tensors of booleans, integers and
float16 to float64, with none of training, chance or images. **{right:,} are right.**
{gaps["rounded"]} miss their tolerance by float32's rounding of results that are next to 0: inverse
`DFT`s, and the tail of GELU. The rest are refused:

| Reason | Cases |
|---|---|
{rows}"""


def main():
    names = list(cases())
    with ProcessPoolExecutor() as pool:
        found = zip(names, pool.map(refusal_of, names, chunksize=16), strict=True)
        refused = {name: reason for name, reason in sorted(found) if reason}
    rounded = sum(bool(ROUNDED.fullmatch(name)) for name in names)
    gaps = {"onnx": onnx.__version__, "cases": len(names), "rounded": rounded, "refused": refused}
    GAPS.write_text(json.dumps(gaps, indent=1) + "\n")


if __name__ == "__main__":
    main()
