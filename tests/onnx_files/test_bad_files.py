"""Damaged and hostile files get a quick, clear error."""

import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tensmith
from onnx_files import test_graphs as graphs
from onnx_files import test_operators as operators
from onnx_files.making import normal, parsed
from tensmith import TensmithError
from tensmith.frontends.onnx.builder import NeedsValues
from tensmith.frontends.onnx.importer import import_program
from tensmith.frontends.onnx.inputs import Request
from tensmith.frontends.onnx.reading import read
from tensmith.options import read_options


def linear():
    return parsed("g (float[N, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))


def refusal(model):
    with pytest.raises(TensmithError) as caught:
        tensmith.compile(model)
    return str(caught.value)


def test_all_unsupported_nodes_are_named_at_once():
    text = refusal(parsed("g (float[2] x) => (y) { a = own.Warp(x)  b = Neg(a)  y = own.Weft(b) }"))
    assert "2 operations" in text and "a  onnx.own.Warp" in text and "y  onnx.own.Weft" in text


@pytest.mark.parametrize(
    "text, message",
    [
        ("g (float[2] x) => (y) { a = Add(x, y)  y = Neg(a) }", "has a cycle"),
        ("g (float[2] x) => (y) { y = Neg(z) }", "has no tensor 'z'"),
        ("g (float[2] x) => (y) { y = Neg(x)  y = Abs(x) }", "two nodes give 'y'"),
        ("g (float[2] x) => (y) { y = Neg<sign=1>(x) }", "no attribute 'sign'"),
        ("g (float[2] x) => (y) { y = Not(x) }", "cannot be float32"),
        ('g (float[2] x) => (y) { y = Add("", x) }', "operand A is missing"),
        ("g (float[2] x) => (y) { y = Add(x) }", "cannot take 1 operands"),
        ("g (float[2] x) => (y) { y = Concat<axis=3>(x, x) }", "no axis 3"),
        ("g (float[99999999, 99999999] x) => (y) { y = Neg(x) }", "absurd shape"),
        ("g (float[1] x) => (y) { y = Expand(x, huge) }", "absurd shape"),
        ("g (string[1] x) => (y) { y = Identity(x) }", "tensors of string"),
        (
            'g (float[2] x) => (y) { y = own.F(x) } <domain: "own"> F (a) => (b) { b = own.F(a) }',
            "nest over 32 deep",
        ),
    ],
)
def test_a_broken_graph(text, message):
    assert message in refusal(parsed(text, huge=np.array([2**40])))


def test_deep_nesting():
    def nested(depth):
        graph = helper.make_graph([], "", [], [helper.make_empty_tensor_value_info("x")])
        model = parsed("g (float[2] x, bool c) => (y) { y = If(c) }")
        node = model.graph.node[0]
        for _ in range(depth):
            node.attribute.append(helper.make_attribute("then_branch", graph))
            node = node.attribute[0].g.node.add(op_type="If")
        return model.SerializeToString()

    assert "nest" in refusal(nested(33)) and "nest" in refusal(nested(150))


def test_a_file_that_is_not_whole(tmp_path):
    path, data = tmp_path / "m.onnx", linear().SerializeToString()
    assert "there is no file" in refusal(path)
    for content, message in [
        (data[: len(data) // 2], "cut short"),
        (b"", "no outputs"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    ]:
        path.write_bytes(content)
        assert message in refusal(path)


def test_external_data_is_whole_and_inside_the_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, data, outside = folder / "m.onnx", folder / "m.data", tmp_path / "other.data"
    onnx.save(linear(), path, save_as_external_data=True, location="m.data")
    assert "give it by its path" in refusal(path.read_bytes())
    outside.write_bytes(data.read_bytes())
    data.write_bytes(b"short")
    assert "cut short" in refusal(path)
    data.unlink()
    assert "is missing" in refusal(path)
    data.symlink_to(outside)
    assert "outside its folder" in refusal(path)
    for location in ("../other.data", str(outside)):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        assert "outside its folder" in refusal(path)


@pytest.mark.needs("cc")
def test_names_stay_text_in_c(tmp_path):
    name, size = 'x */ ; "\\\n#error x\n??/', "n */ +\n#error n"
    x = helper.make_tensor_value_info(name, TensorProto.FLOAT, [size])
    node = helper.make_node("Gather", [name, "i"], [f"{name}y"], name)
    index = helper.make_tensor_value_info("i", TensorProto.INT64, [2])
    y = helper.make_empty_tensor_value_info(f"{name}y")
    compiled = tensmith.compile(helper.make_model(helper.make_graph([node], name, [x, index], [y])))
    assert compiled(**{name: np.float32([4, 5]), "i": np.array([1, 0])}).tolist() == [5, 4]
    compiled.export(tmp_path / "m.c")
    for file in ("m.c", "m.h"):
        subprocess.run(["cc", "-fsyntax-only", "-trigraphs", tmp_path / file], check=True)


def mutated(model, r):
    """With some numbers, names or bytes changed."""
    if r.random() < 0.2:
        data = bytearray(model.SerializeToString())
        data[r.randrange(len(data))] = r.randrange(256)
        return bytes(data)
    graph, numbers = model.graph, [-(2**63), -3, -1, 0, 1, 2, 7, 2**31, 2**62]
    node = r.choice(graph.node)
    names = ["", *(x.name for x in graph.initializer), *(x.output[0] for x in graph.node), "x"]
    match r.randrange(6):
        case 0:
            node.op_type = r.choice(onnx.defs.get_all_schemas()).name
        case 1 if node.input:
            node.input[r.randrange(len(node.input))] = r.choice(names)
        case 2 if node.attribute:
            attribute = r.choice(node.attribute)
            attribute.i = r.choice(numbers)
            attribute.ints[:] = [r.choice([n, r.choice(numbers)]) for n in attribute.ints]
        case 3 if tensors := [x for x in graph.initializer if x.data_type == TensorProto.INT64]:
            tensor = r.choice(tensors)
            tensor.raw_data = np.array(r.choices(numbers, k=len(tensor.raw_data) // 8)).tobytes()
        case 4 if graph.initializer:
            r.choice(graph.initializer).dims.append(r.choice(numbers))
        case _:
            r.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = r.choice(numbers)
    return model.SerializeToString()


def fuzz(count):
    target, imported = read_options().target, 0
    texts = [
        getattr(graphs, x) for x in ("BRANCH", "WHILE", "ROWS", "GROWING", "SCAN", "FUNCTIONS")
    ]
    for seed in range(count):
        r = random.Random(seed)
        print(seed, flush=True)
        if seed % 2:
            model = operators.drawn(r.choice(operators.FAMILIES), seed)[0]
        else:
            constants = graphs.CONSTANTS | graphs.SHAPE_CONSTANTS | {"zero": np.float32(0)}
            model = parsed(r.choice([*texts, graphs.ATTENTION]), root=np.float32(2), **constants)
        try:
            import_program(read(mutated(model, r)), Request(), target)
            imported += 1
        except (TensmithError, NeedsValues):
            pass
    assert count / 20 < imported < count * 0.8


@pytest.mark.parametrize("count", [400, pytest.param(8000, marks=pytest.mark.long)])
def test_mutated_models_are_imported_or_refused(count):
    script = f"""
import resource, sys
sys.path[:] = {sys.path!r}
from onnx_files.test_bad_files import fuzz
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30 + {count} // 20,) * 2)
fuzz({count})"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, f"seed {done.stdout.split()[-1:]}: {done.stderr[-3000:]}"
