"""Arm's Ethos-U, through its compiler Vela."""

import configparser
import csv
import importlib.metadata
import importlib.util
import io
import os
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensmith.core.extras import require
from tensmith.core.units import spell_bytes
from tensmith.errors import TensmithError
from tensmith.runtime.files import mapped
from tensmith.targets.executorch.container import padded
from tensmith.targets.npu.vendor import (
    Payload,
    Settings,
    last_lines,
    run_python,
    total_estimates,
    workspace,
)

_OWN_CONFIG = "Arm/vela.ini"
# A system config and a memory mode. ExecuTorch's examples build their firmware for these.
_DEFAULTS = {
    "u55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": ("Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}
_MEMORIES = {"sram": "SRAM", "dram": "DRAM", "on_chip_flash": "flash", "off_chip_flash": "flash"}
_MAX_CONFIG_BYTES = 1 << 20
_AXES = 6
_SCRATCH_REGION = 1  # where the back end puts inputs and looks for outputs, whatever it is told


class Vela:
    backend = "EthosUBackend"

    def __init__(self, target: str, settings: Settings) -> None:
        require("ethosu", "npu", f"compiling for {target}")
        system, mode = _DEFAULTS[target.split("-")[1]]
        self._settings = settings
        self._system, self._mode = settings.system_config or system, settings.memory_mode or mode
        path = _config_path(settings.vela_config)
        self._config = _read_config(
            path, {"System_Config": self._system, "Memory_Mode": self._mode}
        )
        self._weights_in = _memory_of_weights(self._config, self._system, self._mode)
        self.reads_ram = self._weights_in == "SRAM"
        self._version = importlib.metadata.version("ethos-u-vela")
        self._flags = [
            f"--accelerator-config={target}",
            f"--system-config={self._system}",
            f"--memory-mode={self._mode}",
        ]
        flags = " ".join([*self._flags, f"--config={path.name}"])
        self.specs: Mapping[str, str] = {
            "target": target,
            "output_format": "vela",
            "compile_flags": flags,
            "vela_version": self._version,
        }

    def compile(self, network: bytes, scratch: int) -> Payload:
        payload = self._run(network)
        # Dedicated SRAM has the size that the firmware gives it, which this option would change.
        if payload.scratch > scratch and not payload.fast_scratch:
            payload = self._run(network, f"--arena-cache-size={max(scratch, 0)}")
            if payload.scratch > scratch:
                payload = self._run(network, "--optimise=Size")
        return payload

    def describe(self, payloads: Sequence[Payload]) -> list[str]:
        given, estimates = self._settings, total_estimates(payloads)
        config = os.fspath(given.vela_config or _OWN_CONFIG)
        choices = (
            ("config", config, given.vela_config),
            ("system config", self._system, given.system_config),
            ("memory mode", self._mode, given.memory_mode),
        )
        spelled = ", ".join(f"{name} {x}{' (default)' * (not own)}" for name, x, own in choices)
        lines = [f"Vela {self._version}: {spelled}"]
        if estimates:
            if self.reads_ram:  # Vela counts weights there as on-chip flash.
                estimates |= {"SRAM": estimates["SRAM"] + estimates["flash"], "flash": 0}
            names = dict.fromkeys(_MEMORIES.values())
            memories = ", ".join(
                f"{x} {spell_bytes(int(estimates[x]))}" for x in names if estimates[x]
            )
            lines.append(
                f"Vela estimates {estimates['cycles']:,.0f} cycles "
                f"({estimates['seconds'] * 1e3:.2f} ms), {memories}; "
                f"it leaves {estimates['left']:.0f} operators on the CPU"
            )
            lines.append(f"The NPU reads its weights from {self._weights_in}")
        return lines

    def _run(self, network: bytes, *options: str) -> Payload:
        from tensmith.targets.npu.tflite_file import io_sizes

        with workspace(network) as path:
            folder, config = path.parent, path.with_suffix(".ini")
            with config.open("w", encoding="utf-8") as file:  # plainly, for Vela's simple parser
                self._config.write(file, space_around_delimiters=False)
            arguments = [*self._flags, *options, f"--config={config}", "--output-format=raw"]
            output = run_python(
                "Vela", ["-m", "ethosu.vela", *arguments, f"--output-dir={folder}", path], folder
            )
            left = re.search(r"CPU operators = (\d+)", output)
            results = [*folder.glob("*.npz"), *folder.glob("*_summary_*.csv")]
            if not left or int(left[1]) or len(results) != 2:
                warnings = "".join(re.findall(r"(?m)^Warning.*\n(?:[ \t].*\n)*", output))
                raise TensmithError(
                    "Vela did not put a whole region on the NPU. To work round it, name the "
                    f"module in keep_float{last_lines(warnings or output)}"
                )
            with results[1].open(newline="") as file:
                estimates = _estimates(next(csv.DictReader(file))) | {"left": int(left[1])}
            with np.load(results[0]) as arrays:  # Those that are not read here may be pickles.
                return _payload(arrays, *io_sizes(network), estimates)


def _config_path(given: str | os.PathLike[str] | None) -> Path:
    if given is None or (given == _OWN_CONFIG and not Path(given).exists()):
        package = importlib.util.find_spec("ethosu")
        assert package and package.submodule_search_locations
        return Path(package.submodule_search_locations[0], "config_files", _OWN_CONFIG)
    if not isinstance(given, str | os.PathLike):
        raise TensmithError(f"Vela's config must be the path of an .ini file, got {given!r}")
    return Path(given).absolute()


def _read_config(config: Path, wanted: Mapping[str, object]) -> configparser.ConfigParser:
    """Reads Vela's config, which must have the `wanted` sections."""
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    try:
        if len(data := mapped(config)) > _MAX_CONFIG_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        parser.read_file(io.StringIO(str(data, "utf-8-sig"), newline=None))
    except (OSError, ValueError, configparser.Error) as error:
        reason = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise TensmithError(f"cannot read Vela's config {str(config)!r}: {reason}") from None
    for kind, name in wanted.items():
        names = [x.partition(".")[2] for x in parser.sections() if x.startswith(f"{kind}.")]
        if name not in names:
            raise TensmithError(
                f"{config.name} has no {kind.replace('_', ' ').lower()} {name!r}; "
                f"it has {', '.join(names) or 'none'}"
            )
    return parser


def _memory_of_weights(config: configparser.ConfigParser, system: str, mode: str) -> str:
    """Where weights are: the memory mode gives an AXI port, the system config its memory."""
    port = _setting(config, f"Memory_Mode.{mode}", "const_mem_area") or "Axi0"
    memory = _setting(config, f"System_Config.{system}", f"{port.lower()}_port") or "Sram"
    return memory.upper() if memory.lower() in ("sram", "dram") else "flash"


def _setting(config: configparser.ConfigParser, section: str, key: str) -> str | None:
    """A setting of a section, or of those that it inherits from."""
    seen = set[str]()
    while config.has_section(section):
        if section in seen:
            raise TensmithError(f"in Vela's config, {section} inherits from itself")
        seen.add(section)
        options = {name.lower(): value for name, value in config[section].items()}
        if key in options:
            return options[key]
        section = options.get("inherit", "")
    return None


def _estimates(summary: Mapping[str, str]) -> dict[str, float]:
    found = {"cycles": float(summary["cycles_total"]), "seconds": float(summary["inference_time"])}
    for column, name in _MEMORIES.items():
        found[name] = found.get(name, 0) + float(summary[f"{column}_memory_used"]) * 1024
    return found


def _payload(
    arrays: Any, inputs: Sequence[int], outputs: Sequence[int], estimates: Mapping[str, float]
) -> Payload:
    scratch = int(arrays["scratch_shape"][0])
    blocks = {
        "vela_bin_stream": b"",
        "cmd_data": arrays["cmd_data"].tobytes(),
        "weight_data": arrays["weight_data"].tobytes(),
        "scratch_size": struct.pack("<I", scratch),
        "inputs": _io_block(arrays, "input", inputs),
        "outputs": _io_block(arrays, "output", outputs),
        "vela_end_stream": b"",
    }
    data = b"".join(
        struct.pack("<16sI12x", x.encode(), len(y)) + padded(y) for x, y in blocks.items()
    )
    is_dedicated = int(arrays["scratch_fast_region"]) != int(arrays["scratch_region"])
    return Payload(data, scratch, int(arrays["scratch_fast_shape"][0]) * is_dedicated, estimates)


def _io_block(arrays: Any, side: str, sizes: Sequence[int]) -> bytes:
    shapes, *others = (arrays[f"{side}_{x}"] for x in ("shape", "elem_size", "offset", "region"))
    has_same = shapes.shape == (len(sizes), _AXES) and shapes.prod(1).tolist() == list(sizes)
    if not has_same or (others[-1] != _SCRATCH_REGION).any():
        raise TensmithError(f"Vela has changed the {side}s of a region, or their place in memory")
    return (
        struct.pack("<i", len(sizes)) + np.column_stack([shapes, *others]).astype("<i4").tobytes()
    )
