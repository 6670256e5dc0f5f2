"""PopTorch's `load`, which wraps a saved model again."""

from collections.abc import Callable

from tensmith.compat.poptorch import files
from tensmith.compat.poptorch.executor import PoplarExecutor
from tensmith.compat.poptorch.inference import inferenceModel
from tensmith.compat.poptorch.options import Options
from tensmith.compat.poptorch.training import trainingModel


def load(
    filename: files.Name, edit_opts_fn: Callable[[Options], object] | None = None
) -> PoplarExecutor:
    """The file must be trusted: as in PopTorch, the model is unpickled, which can run any code."""
    is_training = files.read_header(filename).is_training
    model, options, optimizer = files.read_objects(filename)
    if edit_opts_fn is not None:
        edit_opts_fn(options)
    wrapped: PoplarExecutor
    if is_training:
        wrapped = trainingModel(model, options, optimizer)
    else:
        wrapped = inferenceModel(model, options)
    wrapped.loadExecutable(filename)
    return wrapped
