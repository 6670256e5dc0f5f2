"""The Fisher-Yates shuffle, "inside out": it builds the permutation as it goes."""

from tensmith.library.fused_stage import FusedStage


def emit_shuffle(fused: FusedStage) -> None:
    k, root = fused.k, fused.stage.root
    placement, (count,) = fused.placements[root], root.shape
    for position in k.loop(0, count):
        pick = k.to_index(fused.read(root.operands[0], (position,)), count, None)
        fused.write((position,), k.from_index(position))  # in case it picks itself
        fused.write((position,), k.load(placement.buffer, placement.offset((pick,))))
        fused.write((pick,), k.from_index(position))
