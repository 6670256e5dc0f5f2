"""Whole jobs, from a model's name to answers. Saved, they need neither PyTorch nor a compiler."""

from tensmith.tasks.classifier import Classifier, Label
from tensmith.tasks.embedder import Embedder
from tensmith.tasks.encoding.entities import Entity
from tensmith.tasks.generator import Generator, Reply
from tensmith.tasks.reranker import Reranker
from tensmith.tasks.speech.transcript import Segment, Transcript, Word
from tensmith.tasks.transcriber import Transcriber

__all__ = [
    "Classifier",
    "Embedder",
    "Entity",
    "Generator",
    "Label",
    "Reply",
    "Reranker",
    "Segment",
    "Transcriber",
    "Transcript",
    "Word",
]
