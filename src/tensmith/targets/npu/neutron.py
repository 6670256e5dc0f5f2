"""NXP's Neutron, through the converter of its eIQ SDK."""

import importlib.util
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensmith.errors import TensmithError
from tensmith.targets.executorch.container import padded
from tensmith.targets.npu.vendor import Payload, Settings, last_lines, run_python, workspace

_TOOL = "NXP's Neutron converter"
_MAGIC = 0x64434D6E
_HEAD = struct.Struct("<13I")  # the microcode's first words, of which that is the first
_SCRATCH_WORD = 9
_PREFETCH_WORDS = {0: 10, 1: 12}  # by payload version: the size of the buffer for fetched weights
_VERSIONS = {1: 0, 3: 1}  # of the payload, by the outputs that the converter adds
_MAX_IO = 255


class Converter:
    backend = "NeutronBackend"

    def __init__(self, target: str, settings: Settings) -> None:
        if settings.has_vela_options:
            raise TensmithError(f"Vela's settings are for Ethos-U, not for {target}")
        if importlib.util.find_spec("eiq_neutron_sdk") is None:
            raise TensmithError(
                f"the NPU of {target} needs NXP's eiq-neutron-sdk, which is not installed. "
                "Install it from NXP's own package index, as ExecuTorch's examples/nxp/setup.sh "
                "does. These work without it:\n"
                "  -o model.tflite  writes what NXP's own tools take\n"
                "  --deferred       writes a .pte file to finish on a machine that has the SDK\n"
                "  no --delegate    builds C for the chip's Cortex-M33"
            )
        self._target, self._prefetches = target, settings.fetch_constants_to_sram
        self.reads_ram = not self._prefetches  # The NPU itself has no access to flash.
        self.specs: Mapping[str, str] = {
            "target": target,
            "output_format": "tflite",
            "fetch_constants_to_sram": str(self._prefetches),
        }

    def compile(self, network: bytes, scratch: int) -> Payload:
        from tensmith.targets.npu.tflite_file import io_sizes

        with workspace(network) as path:
            script, result = Path(__file__).with_name("neutron_child.py"), path.with_stem("result")
            version = path.with_name("version.txt")
            arguments = script, self._target, path, result, version, str(self._prefetches)
            output = run_python(_TOOL, arguments, path.parent)
            if not result.exists():
                raise TensmithError(f"{_TOOL} ended without a result{last_lines(output)}")
            try:
                payload = _payload(result.read_bytes(), *io_sizes(network), self._prefetches)
            except (struct.error, AttributeError, IndexError, TypeError, ValueError):
                raise TensmithError(
                    f"the result of {_TOOL} is not of the form that is known"
                ) from None
            return replace(payload, specs={"sdk_version": version.read_text("utf-8")})

    def describe(self, payloads: Sequence[Payload]) -> list[str]:
        if not payloads:
            return []
        lines = [
            f"eIQ Neutron SDK {payloads[0].specs['sdk_version']}: the firmware's driver must be of "
            "the same version, or it rejects the microcode"
        ]
        if self._prefetches:
            lines.append(
                "The weights stay in flash, and are prefetched into the NPU's scratch: "
                "build ExecuTorch's Neutron back end with -DEXTERNAL_MEM"
            )
        return lines


def _payload(
    converted: bytes, input_sizes: list[int], output_sizes: list[int], prefetches: bool
) -> Payload:
    import tflite

    from tensmith.targets.npu.tflite_file import io_sizes

    model = tflite.Model.GetRootAs(converted)
    graph = model.Subgraphs(0)
    operators = [graph.Operators(n) for n in range(graph.OperatorsLength())]
    codes = (model.OperatorCodes(x.OpcodeIndex()) for x in operators)
    names = [(x.CustomCode() or b"").decode() or tflite.opcode2name(x.BuiltinCode()) for x in codes]
    if names != ["NeutronGraph"] or model.SubgraphsLength() != 1:
        raise TensmithError(
            f"{_TOOL} did not put a whole region on the NPU, but gave "
            f"{', '.join(names) or 'nothing'}. To work round it, name the module in keep_float"
        )
    *reads, _, _, _ = arguments = operators[0].InputsAsNumpy().tolist()
    writes = operators[0].OutputsAsNumpy().tolist()
    inputs = list(map(graph.InputsAsNumpy().tolist().index, reads))
    outputs = list(map(graph.OutputsAsNumpy().tolist().index, writes[: len(output_sizes)]))
    version = _VERSIONS.get(len(writes) - len(outputs))
    if (
        version is None
        or len(set(outputs)) != len(output_sizes)
        or io_sizes(converted) != (input_sizes, output_sizes)
    ):
        raise ValueError
    if max(len(input_sizes), len(outputs)) > _MAX_IO:
        raise TensmithError(f"a region for Neutron may have {_MAX_IO} inputs, and as many outputs")
    microcode, *others = (_constant(model, graph.Tensors(n)) for n in arguments[-3:])
    words = _HEAD.unpack_from(microcode)
    if words[0] != _MAGIC:
        raise ValueError
    scratch = words[_SCRATCH_WORD]
    if prefetches:  # The back end takes both buffers from the temporary allocator.
        scratch += words[_PREFETCH_WORDS[version]]
    # The network has its own transposes, so the back end is to make none.
    transposes = [0] * (len(inputs) + len(outputs))
    header = bytes(
        [len(inputs), len(outputs), len(input_sizes), *transposes, *inputs, *outputs, version]
    )
    return Payload(b"".join(map(padded, (header, microcode, *others))), scratch)


def _constant(model: Any, tensor: Any) -> bytes:
    buffer = model.Buffers(tensor.Buffer())
    return bytes(buffer.DataAsNumpy()) if buffer.DataLength() else b""
