"""PopTorch's enumerations, with its values."""

from enum import Enum, IntEnum

from tensmith.compat.batching import CommGroupType as CommGroupType
from tensmith.compat.batching import OutputMode as OutputMode


class ReductionType(IntEnum):
    Sum = 0
    Mean = 1
    NoReduction = 2


class DataLoaderMode(IntEnum):
    Sync = 0
    Async = 1
    AsyncRebatched = 2


# The rest are arguments of hints, and decide nothing here.
AutoStage = IntEnum("AutoStage", "SameAsIpu AutoIncrement", start=0)
ConnectionType = IntEnum("ConnectionType", "Always OnDemand Never", start=0)
Liveness = IntEnum(
    "Liveness", "AlwaysLive OffChipAfterFwd OffChipAfterFwdNoOverlap OffChipAfterEachPhase", start=0
)
MeanReductionStrategy = IntEnum("MeanReductionStrategy", "Running Post PostAndLoss", start=0)
MultiConvPlanType = IntEnum("MultiConvPlanType", "Parallel Serial", start=0)
SharingStrategy = IntEnum("SharingStrategy", "SharedMemory FileSystem Fork ForkServer", start=0)
SyncPattern = IntEnum("SyncPattern", "Full SinglePipeline ReplicaAndLadder", start=0)


class MatMulSerializationMode(Enum):
    InputChannels = "input_channels"
    ReducingDim = "reducing_dim"
    OutputChannels = "output_channels"
    Disabled = "none"


class OverlapMode(Enum):
    NoOverlap = "no_overlap"
    OverlapAccumulationLoop = "overlap_accumulation_loop"
    OverlapDeviceIterationLoop = "overlap_device_iteration_loop"
