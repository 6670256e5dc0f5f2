"""What each NPU takes: for each of TFLite's operators, the rules that it must keep.

Arm's are from Vela's report of supported operators and from trying it. NXP's are those of its own
back end for ExecuTorch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

from tensmith.core.dtypes import INT8
from tensmith.targets.npu.network import Operator
from tensmith.targets.npu.resizing import BILINEAR, NEAREST


class Rule(NamedTuple):
    text: str
    holds: Callable[[Operator], bool]


Rules: TypeAlias = Mapping[str, Sequence[Rule]]


def broken_rule(rules: Rules, op: Operator) -> str | None:
    if op.kind not in rules:
        return f"the NPU has no {op.kind}"
    return next((f"{op.kind}: {rule.text}" for rule in rules[op.kind] if not rule.holds(op)), None)


def _shapes(op: Operator) -> list[tuple[int, ...]]:
    return [x.shape for x in (*op.inputs, op.output) if x.dtype == INT8 and x.data is None]


def _axes(most: int) -> Rule:
    return Rule(
        f"a tensor must have from 1 to {most} axes",
        lambda op: all(1 <= len(shape) <= most for shape in _shapes(op)),
    )


def _terms(op: Operator) -> int:
    return math.prod(op.inputs[1].shape) // op.output.shape[-1]


def _is_padded(op: Operator) -> bool:
    return op.source is not None and any(map(any, op.source.settings["margins"]))


def _factors(op: Operator) -> set[float]:
    """The factors by which an image's sides grow. A side that stays at 1 has none."""
    corner = op.options["align_corners"]
    sides = zip(op.inputs[0].shape[1:3], op.output.shape[1:3], strict=True)
    return {
        (new - corner) / (old - corner or math.nan) for old, new in sides if (old, new) != (1, 1)
    }


def _table(kinds: str, *tables: Rules) -> dict[str, Sequence[Rule]]:
    """These operators and those of the tables, for up to four axes, with each table's rules."""
    names = (*kinds.split(), *(kind for table in tables for kind in table))
    return {kind: (_axes(4), *(x for y in tables for x in y.get(kind, ()))) for kind in names}


_EVERYWHERE = """
    RESHAPE TRANSPOSE SLICE PAD PADV2 CONCATENATION QUANTIZE ADD SUB MUL MAXIMUM MINIMUM
    RELU RELU6 LEAKY_RELU PRELU LOGISTIC TANH ABS EXP LOG
"""
# 65,536 weights of 127 are the most that the sums of Ethos-U hold, and an int32 holds them too.
_SHORT_SUMS = Rule(
    "an output may have 65,536 weights at the most", lambda op: _terms(op) <= 1 << 16
)
_SHORT_ROWS = Rule(
    "a row of either operand may be 65,536 long",
    lambda op: max(x.shape[-1] for x in op.inputs) <= 1 << 16,
)
# Past these two, Vela takes minutes and gigabytes.
_SHORT_SIDES = Rule(
    "a side must be shorter than 65,536", lambda op: max(op.inputs[0].shape[1:3]) < 1 << 16
)
_FEW_LONG_STRIDES = Rule(
    "with a stride over 3, a side of the result may be 4,096 long",
    lambda op: max(op.stride) <= 3 or max(op.output.shape[1:3]) <= 4096,
)
_ETHOS_POOL = Rule(
    "a window may be 256 high, and have 65,536 elements",
    lambda op: op.window[0] <= 256 and math.prod(op.window) <= 1 << 16,
)
_ETHOS: Rules = {
    "CONV_2D": [_SHORT_SUMS, _SHORT_SIDES],
    "DEPTHWISE_CONV_2D": [_SHORT_SUMS, _SHORT_SIDES],
    "FULLY_CONNECTED": [_SHORT_SUMS],
    "BATCH_MATMUL": [_SHORT_ROWS],
    "MAX_POOL_2D": [_ETHOS_POOL, _SHORT_SIDES],
    "AVERAGE_POOL_2D": [_ETHOS_POOL, _SHORT_SIDES],
    "MEAN": [
        Rule(
            "an axis must be shorter than 4,096",
            lambda op: all(op.inputs[0].shape[n] < 4096 for n in op.setting(1)),
        )
    ],
    "SOFTMAX": [
        Rule(
            "it must have fewer than 65,536 rows",
            lambda op: math.prod(op.output.shape[:-1]) < 1 << 16,
        ),
        # TFLite's sum of a row has 12 bits before the point.
        Rule("a row must be shorter than 4,096", lambda op: op.output.shape[-1] < 4096),
    ],
}
_ETHOS_KINDS = f"{_EVERYWHERE} HARD_SWISH GELU ELU"

_BY_2_4_OR_8 = Rule(
    "both sides must grow by the same factor of 2, 4 or 8",
    lambda op: _factors(op) in ({2}, {4}, {8}),
)
_PLAIN_IF_LONG = Rule(
    "with padding or dilation, the stride may be 3 at the most",
    lambda op: max(op.stride) <= 3 or not (max(op.dilation) > 1 or _is_padded(op)),
)
_ONE_IMAGE = Rule("the batch must be 1", lambda op: op.output.shape[0] == 1)
ETHOS_U55 = _table(
    _ETHOS_KINDS,
    _ETHOS,
    {
        "CONV_2D": [_PLAIN_IF_LONG, _FEW_LONG_STRIDES],
        "MAX_POOL_2D": [_PLAIN_IF_LONG, _FEW_LONG_STRIDES],
        "AVERAGE_POOL_2D": [_PLAIN_IF_LONG, _FEW_LONG_STRIDES],
        "DEPTHWISE_CONV_2D": [
            Rule("the stride may be 3 at the most", lambda op: max(op.stride) <= 3)
        ],
        NEAREST: [_ONE_IMAGE, _BY_2_4_OR_8],
        BILINEAR: [
            _ONE_IMAGE,
            _BY_2_4_OR_8,
            Rule(
                "without align_corners, both sides must double",
                lambda op: (
                    op.options["align_corners"]
                    or (_factors(op) == {2} and min(op.output.shape[1:3]) > 1)
                ),
            ),
        ],
    },
) | {
    "RESHAPE": [_axes(6)],
    "TRANSPOSE": [
        _axes(6),
        Rule(
            "all but any two axes may have 65,536 elements together",
            lambda op: all(
                math.prod(part) <= 1 << 16
                for shape in [[extent for extent in op.output.shape if extent > 1]]
                for part in combinations(shape, max(1, len(shape) - 2))
            ),
        ),
    ],
}
ETHOS_U85 = _table(
    _ETHOS_KINDS,
    _ETHOS,
    {
        NEAREST: [
            Rule("a side may grow 1,024-fold", lambda op: all(x <= 1024 for x in _factors(op)))
        ],
        BILINEAR: [
            Rule(
                "each side must grow by a power of two, up to 1,024",
                lambda op: _factors(op) <= {2**n for n in range(11)},
            )
        ],
    },
) | {"RESHAPE": [_axes(6)], "TRANSPOSE": [_axes(6)]}

_MACS = 8  # in each of the pipelines of the i.MX RT700's Neutron
_NEUTRON_WINDOW = Rule(
    "the window, the stride and the dilation may be 4,096 at the most",
    lambda op: max(*op.window, *op.stride, *op.dilation) <= 4096,
)
_NEUTRON_DEPTH = Rule(
    f"the window's area times the input channels, rounded up to {_MACS}s, must be below 65,536",
    lambda op: math.prod(op.window) * -(-op.inputs[0].shape[-1] // _MACS) * _MACS < 1 << 16,
)
_ONE_IS_WHOLE = Rule(
    "one operand must have the result's shape",
    lambda op: any(x.shape == op.output.shape for x in op.inputs),
)
_NEUTRON_RESIZE = Rule(
    "each side must grow by 1, 2, 4 or 8", lambda op: _factors(op) <= {1, 2, 4, 8}
)
NEUTRON = _table(
    _EVERYWHERE,
    {
        "CONV_2D": [
            Rule(
                "it must not have groups",
                lambda op: op.inputs[0].shape[-1] == op.inputs[1].shape[-1],
            ),
            _NEUTRON_WINDOW,
            _NEUTRON_DEPTH,
        ],
        "DEPTHWISE_CONV_2D": [
            Rule("each channel must give one", lambda op: op.options["depth_multiplier"] == 1),
            _NEUTRON_WINDOW,
            _NEUTRON_DEPTH,
        ],
        "FULLY_CONNECTED": [_SHORT_SUMS],
        **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), (_NEUTRON_WINDOW,)),
        **dict.fromkeys(("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"), (_ONE_IS_WHOLE,)),
        **dict.fromkeys((NEAREST, BILINEAR), (_NEUTRON_RESIZE,)),
        "BATCH_MATMUL": [
            _SHORT_ROWS,
            Rule("its operands must be two tensors", lambda op: op.inputs[0] is not op.inputs[1]),
        ],
        "MEAN": [],
        "SOFTMAX": [
            Rule("it needs two axes or more", lambda op: len(op.output.shape) > 1),
            Rule(
                f"a row's length must be a multiple of {_MACS}, below 2,048",
                lambda op: op.output.shape[-1] in range(0, 2048, _MACS),
            ),
            Rule(
                "it may have 4,096 rows, and 524,288 elements",
                lambda op: (
                    math.prod(op.output.shape[:-1]) <= 4096
                    and math.prod(op.output.shape) <= _MACS << 16
                ),
            ),
        ],
    },
)
