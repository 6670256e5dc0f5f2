"""Small models written in C, so that the runtime is tested without the compiler."""

import dataclasses
import functools
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tensmith.runtime
from tensmith.core.origin import Origin
from tensmith.core.trees import FORWARD, Tree
from tensmith.runtime import host
from tensmith.runtime.artifact import Artifact, Code, EntryPoint, PackedWeight
from tensmith.runtime.manifest import Plan, Signature, SizeRange, Step, TensorSpec
from tensmith.runtime.memory import aligned_bytes
from tensmith.targets.cpu.source import CSource
from tensmith.targets.cpu.toolchain import build_library, build_pool

RUNTIME = Path(tensmith.runtime.__file__).parent
TENSOR = Tree("tensor")
TABLE = np.array([0.5, 1.5, 2.5, 3.5], np.float32)


def named(**children):
    return Tree("dict", tuple(children.values()), tuple(children))


def constant(value):
    return Tree("constant", value=value)


def make_artifact(text, inputs, outputs, weights=b"", costs="", **fields):
    """`costs` is the body of `tensmith_costs`, and `fields` are as for `with_fields`."""
    arguments = named(**{spec.name: TENSOR for spec in inputs})
    results = TENSOR if len(outputs) == 1 else Tree("tuple", (TENSOR,) * len(outputs))
    text += f"\nvoid tensmith_costs(const tsm_int *sizes, tsm_int *out) {{ {costs} }}"
    library = build_library(CSource((RUNTIME / "abi.h").read_text(), (text,)))
    code = Code("generic", host.system(), host.architecture(), (), library, build_pool())
    entry = EntryPoint(Signature(inputs, outputs, arguments, results), (code,))
    artifact = with_fields(Artifact({FORWARD: entry}), **fields)
    return with_weights(artifact, weights) if weights else artifact


def with_fields(artifact, **fields):
    """Sets its threads or its variants, or fields of its signature and of each variant's plan."""
    (entry,), threads = artifact.entries.values(), fields.pop("threads", artifact.threads)
    plan = {x.name: fields.pop(x.name) for x in dataclasses.fields(Plan) if x.name in fields}
    variants = fields.pop("variants", entry.variants)
    variants = tuple(replace(code, plan=replace(code.plan, **plan)) for code in variants)
    entry = EntryPoint(replace(entry.signature, **fields), variants)
    return replace(artifact, entries={FORWARD: entry}, threads=threads)


def with_weights(artifact, data):
    packed = aligned_bytes(len(data))
    packed[:] = np.frombuffer(data, np.uint8)
    weights = (PackedWeight(("table",), "uint8", packed.shape, packed),)
    return with_fields(artifact, variants=[replace(x, weights=weights) for x in variants(artifact)])


def variants(artifact):
    return artifact.entries[FORWARD].variants


@functools.cache
def offset_model(offset=1, more=""):
    """x + offset, for a float32 x of shape (2, 3)."""
    text = f"""
    tsm_int tensmith_run(tsm_context *context) {{
      const float *x = context->tensors[0];
      float *y = context->tensors[1];
      if ((tsm_int)x % 4) return 7;
      for (int i = 0; i < 6; i++) y[i] = x[i] + {offset};
      return 0;
    }}
    tsm_int tensmith_measure(const tsm_int *sizes, tsm_int *out) {{
      out[0] = out[1] = 0, out[2] = out[4] = 2, out[3] = out[5] = 3;
      return 0;
    }}"""
    x, y = (TensorSpec(name, "float32", (2, 3)) for name in "xy")
    return make_artifact(text + more, (x,), (y,))


@functools.cache
def lookup_model():
    """`lookup` below, by way of the weights, the scratch, the arena and two launches."""
    text = """
    static void gather(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                       tsm_int follows) {
      volatile float *scratch = (float *)(context->scratch + thread * context->scratch_bytes);
      tsm_int index = ((tsm_int *)buffers[0])[task];
      if (index < 0 || index > 3) { context->failure = 1; return; }
      *scratch = ((const float *)*context->weights)[index];
      ((float *)context->arena)[task] = *scratch * ((float *)buffers[1])[task];
    }
    static void spread(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                       tsm_int follows) {
      ((float *)buffers[4])[task] = ((float *)context->arena)[task / 2] +
                                    ((float *)buffers[2])[task] * *(float *)buffers[3];
    }
    tsm_int tensmith_run(tsm_context *context) {
      if (context->version != TSM_ABI_VERSION) return TSM_WRONG_VERSION;
      if (((tsm_int)context->arena | (tsm_int)context->scratch | (tsm_int)*context->weights) % 64)
        return 2;
      tsm_kernel *steps[] = {gather, spread};
      for (int step = 0; step < 2 && !context->failure; step++) {
        tsm_int start = context->timings ? context->clock() : 0;
        context->parallel_for(context, steps[step], context->tensors, context->sizes[0] << step);
        if (context->timings) context->timings[step] += context->clock() - start;
      }
      *(tsm_int *)context->tensors[5] = context->threads;
      return context->failure;
    }
    tsm_int tensmith_measure(const tsm_int *sizes, tsm_int *out) {
      out[0] = 4 * sizes[0], out[1] = 64;
      out[2] = out[3] = sizes[0], out[4] = out[5] = 2 * sizes[0];
      return 0;
    }"""
    inputs = (
        TensorSpec("index", "int64", ("n",)),
        TensorSpec("scale", "float32", ("n",)),
        TensorSpec("pairs", "float32", ("2*n",)),
        TensorSpec("gain", "float32", ()),
    )
    origin = Origin("aten.embedding.default", 'tab"le[', "modèle\\.py", 7)
    return make_artifact(
        text,
        inputs,
        (TensorSpec("y", "float32", ("2*n",)), TensorSpec("threads", "int64", ())),
        TABLE.tobytes(),
        sizes=(SizeRange("n", 0, 400_000),),
        steps=(Step("gather", (origin,), 1, 2), Step("spread", (), 3, 4)),
        failures=("an index is out of range", "memory is not aligned"),
    )


@functools.cache
def counter_model(weight_bytes=8, flops=0):
    """Adds its first weight, 1, to its state, which starts at 100, and gives the sum.

    Given a gate of 1, it sets that to 2 and waits, holding the pool, until someone changes it.
    """
    text = """
    static void wait(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                     tsm_int follows) {
      volatile tsm_int *gate = buffers[0];
      if (task || *gate != 1) return;
      tsm_int deadline = context->clock() + 40000000000;
      for (*gate = 2; *gate == 2 && context->clock() < deadline;) {}
    }
    tsm_int tensmith_run(tsm_context *context) {
      tsm_int *const *tensors = (tsm_int *const *)context->tensors;
      tsm_int *log = (tsm_int *)context->arena;
      log[1] = *tensors[1], log[0] = 1;
      *tensors[2] = *tensors[1] += **context->weights;
      context->parallel_for(context, wait, context->tensors, 2);
      return 0;
    }
    tsm_int tensmith_commit(tsm_context *context) { return *(tsm_int *)context->arena = 0; }
    tsm_int tensmith_rollback(tsm_context *context) {
      tsm_int *log = (tsm_int *)context->arena;
      if (log[0]) *(tsm_int *)context->tensors[1] = log[1];
      return log[0] = 0;
    }
    tsm_int tensmith_measure(const tsm_int *sizes, tsm_int *out) {
      return out[0] = 16, out[1] = 0;
    }"""
    gate, total, count = (TensorSpec(name, "int64", ()) for name in ("gate", "total", "count"))
    fields = {"state": (total,), "updates": (1,), "steps": (Step("add", (), flops, 0),)}
    weights, costs = b"\1" * weight_bytes, f"out[0] = {flops};"
    artifact = make_artifact(text, (gate,), (count,), weights, costs, **fields)
    return replace(artifact, state={"total": np.array(100)})


def lookup(index, scale, pairs, gain):
    return np.repeat(TABLE[index] * scale, 2) + pairs * gain


def lookup_inputs(n, seed=0):
    random = np.random.default_rng(seed)
    scale, pairs = (random.standard_normal(size, np.float32) for size in (n, 2 * n))
    return [random.integers(0, 4, n), scale, pairs, np.array(3, np.float32)]


def python_command(script, *arguments):
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]


def run_python(script, *arguments, launcher=(), **environment):
    command = [*launcher, *python_command(script, *arguments)]
    environment = os.environ | environment
    environment.pop("OPENBLAS_CORETYPE", None)  # An emulated CPU may lack what it asks for.
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def on_small_disk(folder, options):
    """A launcher for a command that alone sees a new tmpfs at `folder`."""
    mount = 'mount -t tmpfs -o "$1" none "$2" && shift 2 && exec "$@"'
    launcher = ["unshare", "-rm", "sh", "-c", mount, "sh", options, str(folder)]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("a small disk needs `unshare` and user namespaces")
    return launcher
