"""The models that a server has, each with its worker."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from starlette.requests import Request

from tensmith.runtime.model import LoadedModel
from tensmith.serving.protocol import ApiError
from tensmith.serving.workers import EncodingWorker, GeneratingWorker, Job, SteppingWorker, Worker
from tensmith.tasks import Embedder, Generator, Reranker

_ROUTES = {
    "Generator": "/v1/chat/completions",
    "Embedder": "/v1/embeddings",
    "Reranker": "/v1/rerank",
    "Classifier": "/v1/classify",
    "Transcriber": "/v1/audio/transcriptions",
    "LoadedModel": "/v2/models/NAME/infer",
}


@dataclass(eq=False)
class Served:
    name: str
    model: Any  # a task, or a `LoadedModel`
    created: int = field(default_factory=lambda: int(time.time()))
    tokens: Counter[str] = field(default_factory=Counter)  # "prompt" and "completion"

    @cached_property
    def worker(self) -> Worker:
        if isinstance(self.model, Generator):
            return GeneratingWorker(self.model.batch())
        is_encoder = isinstance(self.model, Embedder | Reranker)
        return EncodingWorker(self.model.run) if is_encoder else SteppingWorker()

    @property
    def route(self) -> str:
        return _ROUTES[type(self.model).__name__]

    def submit(self, request: Request, work: Any) -> Job:
        return self.worker.submit(work, request.state.cleanup)


@dataclass
class Models:
    """A file from `tensmith compile` may be in both, under one name."""

    tasks: Mapping[str, Served]
    plain: Mapping[str, Served]

    @property
    def by_name(self) -> dict[str, Served]:
        return {**self.plain, **self.tasks}

    def find(self, name: str | None, kind: type) -> Served:
        """The name may be left out if only one model is of that kind."""
        served = self.plain if kind is LoadedModel else self.tasks
        fitting = {key: x for key, x in served.items() if isinstance(x.model, kind)}
        if name in fitting or (name is None and len(fitting) == 1):
            return fitting[name or next(iter(fitting))]
        if name in self.by_name:
            raise ApiError(f"the model {name!r} answers at {self.by_name[name].route}", "model")
        problem = "name a model" if name is None else f"there is no model {name[:200]!r}"
        others = f"these answer here: {', '.join(fitting)}" if fitting else "none answers here"
        status, code = (400, None) if name is None and fitting else (404, "model_not_found")
        raise ApiError(f"{problem}; {others}", "model", status, code)


def admit(request: Request, name: str | None, kind: type) -> Served:
    """The model that a request is for, with a place in its queue."""
    models: Models = request.app.state.models
    served = models.find(name, kind)
    request.state.model = served.name
    served.worker.admit(request.state.cleanup)
    return served
