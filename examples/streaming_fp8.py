"""Streams batches of FP8 rows through a layer, in one native loop. It needs no PyTorch."""

import numpy as np

import tensmith.builder as popxl
import tensmith.builder.ops as ops
from tensmith.builder.fp8_utils import host_pow2scale_cast_from_fp8, host_pow2scale_cast_to_fp8

BATCHES, ROWS, WIDTH = 16, 8, 64
# Powers of two that bring each tensor into the middle of FP8's range.
INPUT_SCALE, WEIGHT_SCALE, OUTPUT_SCALE = 4, 7, 4


def main() -> tuple[float, float]:
    rng = np.random.default_rng(0)
    batches = rng.standard_normal((BATCHES, ROWS, WIDTH), np.float32)
    matrix = rng.standard_normal((WIDTH, WIDTH), np.float32) / 8

    ir = popxl.Ir()
    ir.num_host_transfers = BATCHES
    with ir.main_graph:
        source = popxl.h2d_stream([ROWS, WIDTH], popxl.float8_143, "rows")
        sink = popxl.d2h_stream([ROWS, WIDTH], popxl.float8_143, "activations")
        weights = popxl.variable(matrix, popxl.float8_143, "weights", log2_scale=WEIGHT_SCALE)
        peak = popxl.variable(0, popxl.float16, "peak")

        def layer(weights: popxl.Tensor, peak: popxl.TensorByRef) -> None:
            undo = popxl.constant(-INPUT_SCALE - WEIGHT_SCALE)
            y = ops.relu(ops.matmul_pow2scaled(ops.host_load(source), weights, undo))
            ops.var_updates.copy_var_update_(peak, ops.maximum(peak, ops.max(y)))
            scale = popxl.constant(OUTPUT_SCALE)
            ops.host_store(sink, ops.pow2scale_cast_to_fp8(y, scale, popxl.float8_143))

        ops.repeat(ir.create_graph(layer, weights, peak), BATCHES, weights, peak)

    with popxl.Session(ir, "cpu") as session:
        packed = host_pow2scale_cast_to_fp8(batches, popxl.float8_143, INPUT_SCALE)
        outputs = session.run({source: packed})
        highest = float(session.get_tensor_data(peak))

    result = host_pow2scale_cast_from_fp8(outputs[sink], popxl.float32, -OUTPUT_SCALE)
    exact = np.maximum(batches @ matrix, 0)
    error = float(np.linalg.norm(result - exact) / np.linalg.norm(exact))
    print(f"{BATCHES} batches: highest activation {highest:.2f}, {error:.1%} from float32")
    return error, highest / float(exact.max())


if __name__ == "__main__":
    main()
