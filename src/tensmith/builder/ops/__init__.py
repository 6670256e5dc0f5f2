"""The operations. One whose name ends in `_` changes, or is an alias of, its first argument."""

# ruff: noqa: F403

from tensmith.builder.ops import collectives as collectives
from tensmith.builder.ops import var_updates as var_updates
from tensmith.builder.ops.control import *
from tensmith.builder.ops.elementwise import *
from tensmith.builder.ops.fp8 import *
from tensmith.builder.ops.indexing import *
from tensmith.builder.ops.layers import *
from tensmith.builder.ops.losses import *
from tensmith.builder.ops.printing import *
from tensmith.builder.ops.random import *
from tensmith.builder.ops.reductions import *
from tensmith.builder.ops.resampling import *
from tensmith.builder.ops.shapes import *
