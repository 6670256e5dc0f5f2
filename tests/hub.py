"""For tests that download a pretrained model."""

import importlib
from contextlib import contextmanager

import pytest
from huggingface_hub import constants, errors

http = importlib.import_module(errors.HTTPError.__module__)  # Its name varies with the client.
_NO_CONNECTION = (
    errors.OfflineModeIsEnabled,
    http.NetworkError,
    http.ProxyError,
    http.TimeoutException,
)
_NO_GATEWAY = (502, 503, 504)


@contextmanager
def skipping_without_hub():
    """A missing model, a full disk and any other error still fail the test."""
    try:
        yield
    except (OSError, http.HTTPError) as error:
        if cause := _unreachable(error):
            pytest.skip(f"Hugging Face is out of reach: {cause}")
        raise


def _unreachable(error):
    """The client says "check your connection" of a 404 too, so only the causes tell."""
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, _NO_CONNECTION) or status in _NO_GATEWAY:
            return error
        if constants.HF_HUB_OFFLINE and isinstance(error, errors.LocalEntryNotFoundError):
            return error
        error = error.__cause__
    return None
