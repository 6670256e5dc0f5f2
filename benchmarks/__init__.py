"""Tensmith beside its peers, in one run. See `python -m benchmarks --help`."""

import os

# The peers read these as they are imported, so they are set before anything else here is.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["NNCF_CI"] = "1"  # which turns its telemetry off
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# These would hold OpenBLAS to another CPU's kernels.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
