"""PopTorch's interface, running on the CPU. See docs/poptorch.md.

import tensmith.compat.poptorch as poptorch
"""

from tensmith.compat.batching import CommGroupType, OutputMode
from tensmith.compat.poptorch import optim
from tensmith.compat.poptorch.data import DataLoader
from tensmith.compat.poptorch.enums import (
    AutoStage,
    ConnectionType,
    DataLoaderMode,
    Liveness,
    MatMulSerializationMode,
    MeanReductionStrategy,
    MultiConvPlanType,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
)
from tensmith.compat.poptorch.executor import PoplarExecutor, isRunningOnIpu
from tensmith.compat.poptorch.hints import (
    BeginBlock,
    Block,
    BlockFunction,
    MultiConv,
    NameScope,
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
    TensorLocationSettings,
    ipu_print_tensor,
    ipuHardwareIsAvailable,
    ipuHardwareVersion,
    nop,
    recomputationCheckpoint,
    removeBlocks,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
    setLogLevel,
)
from tensmith.compat.poptorch.inference import inferenceModel
from tensmith.compat.poptorch.loading import load
from tensmith.compat.poptorch.losses import identity_loss
from tensmith.compat.poptorch.ops import cond, dynamic_slice, dynamic_update, for_loop
from tensmith.compat.poptorch.options import Options
from tensmith.compat.poptorch.training import trainingModel
from tensmith.core.hooks import register_post_compile_hook as registerPostCompileHook
from tensmith.core.hooks import register_pre_compile_hook as registerPreCompileHook
from tensmith.errors import TensmithError as Error

__all__ = [
    "AnchorMode",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "CommGroupType",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConv",
    "MultiConvPlanType",
    "NameScope",
    "Options",
    "OutputMode",
    "OverlapMode",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "PoplarExecutor",
    "ReductionType",
    "SerialPhasedExecution",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorLocationSettings",
    "cond",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "load",
    "nop",
    "optim",
    "recomputationCheckpoint",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
    "trainingModel",
]

AnchorMode = OutputMode  # its name in PopTorch's earlier releases
