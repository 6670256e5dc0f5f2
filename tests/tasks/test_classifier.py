"""Classifying and reranking, beside transformers' pipelines and CrossEncoder."""

import io
import itertools
import json
from pathlib import Path

import encoders
import numpy as np
import pytest
import transformers
from encoders import LIMIT, TAGS, texts
from hub import skipping_without_hub
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tensmith import TensmithError
from tensmith.tasks import Classifier, Reranker
from tensmith.tasks.compiling.image_recipes import KNOWN, checked_recipe
from tensmith.tasks.descriptions import EncoderDescription
from tensmith.tasks.encoding.entities import AGGREGATIONS, windows
from tensmith.tasks.encoding.images import read_image
from tensmith.tasks.encoding.inputs import tokens_for
from tensmith.tasks.encoding.tokens import TextSplitter

TEXTS = texts(30)
SCORER = "ForSequenceClassification"


def assert_same_labels(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert [x.score for x in own] == sorted((x.score for x in own), reverse=True)
        assert dict(own) == pytest.approx({x["label"]: x["score"] for x in other}, abs=2e-5)


def photograph(width, height):
    return Image.fromarray(
        np.random.default_rng(width).integers(0, 256, (9, 9, 3), np.uint8)
    ).resize((width, height))


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def cross_encoder(source):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(source), device="cpu")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("activation", [None, "torch.nn.modules.activation.Tanh"])
@pytest.mark.parametrize("is_onnx", [False, True])
@pytest.mark.sample(1)
def test_a_reranker_has_its_own_activation(activation, is_onnx, tmp_path, cli):
    section = {"sentence_transformers": {"activation_fn": activation}} if activation else {}
    folder = encoders.save(tmp_path / "own", SCORER, labels=["score"], **section)
    theirs, queries = cross_encoder(folder), ("", "the cat", TEXTS[1] * 3)
    wanted = [theirs.predict([(query, x) for x in TEXTS]) for query in queries]
    if is_onnx:
        encoders.to_onnx(folder, SCORER)
    ours = Reranker(folder)
    assert np.ptp(wanted) > 0.1
    np.testing.assert_allclose([ours.score(x, TEXTS) for x in queries], wanted, atol=2e-5)
    assert np.array_equal(ours.score("cat", TEXTS), [ours.score("cat", x)[0] for x in TEXTS])
    ours.save("ranker.tsm")
    cli.succeeds("run", "ranker.tsm", "the cat", *TEXTS[1:4], "-o", "scores.npy")
    assert np.array_equal(np.load("scores.npy"), ours.score("the cat", TEXTS[1:4]))


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"problem_type": "multi_label_classification"},
        {"problem_type": "regression"},
        {"kind": "gpt2", "pad_token_id": None},
        {"kind": "distilbert", "hidden_dim": 32},
        {"kind": "bart", "eos_token_id": 3, "init_std": 0.3, "decoder_layers": 1},
    ],
    ids=str,
)
def test_texts_and_pairs(settings, tmp_path):
    folder = encoders.save(tmp_path, SCORER, labels=["no", "maybe", "yes"], **settings)
    if "kind" in settings:
        encoders.tokenizer(model_input_names=["input_ids", "attention_mask"]).save_pretrained(
            folder
        )
    ours, theirs = Classifier(folder), transformers.pipeline("text-classification", str(folder))
    pairs = [("the cat", ""), ("", "the cat"), *itertools.pairwise(TEXTS[1:])]
    given = [*TEXTS, *({"text": a, "text_pair": b} for a, b in pairs)]
    assert_same_labels(ours.classify([*TEXTS, *pairs]), theirs(given, top_k=None, truncation=True))
    assert ours.classify(given[-1], top_k=2) == ours.classify(pairs)[-1][:2]
    with pytest.raises(TensmithError, match="does not give one score for a pair: use a Classifier"):
        Reranker(folder)


def test_an_empty_second_text_is_none_as_in_the_pipeline():
    own = encoders.tokenizer()
    about = {"max_length": LIMIT, "precision": "fp32"}
    splitter = TextSplitter(EncoderDescription(tokenizer=own.backend_tokenizer.to_str(), **about))
    for pair in (("the cat", ""), ("", "the cat"), ("", "")):
        assert tokens_for(splitter, [("it", pair)])[0].ids == own(*pair)["input_ids"]


def assert_same_entities(model, pipeline, sentences):
    for aggregation in AGGREGATIONS:
        wanted = pipeline(sentences, aggregation_strategy=aggregation)
        assert sum(map(len, wanted)) > len(sentences) / 2
        for own, other in zip(
            model.entities(sentences, aggregation=aggregation), wanted, strict=True
        ):
            spans = [(x.get("entity_group") or x["entity"], x["start"], x["end"]) for x in other]
            assert [(x.label, x.start, x.end) for x in own] == spans
            assert [x.score for x in own] == pytest.approx([x["score"] for x in other], abs=2e-5)


def test_entities(tmp_path):
    folder = encoders.save(tmp_path, "ForTokenClassification", labels=TAGS)
    model, short = Classifier(folder), [x.replace("é", "e") for x in texts(20, longest=10)]
    assert_same_entities(model, transformers.pipeline("token-classification", str(folder)), short)
    long = " ".join(short)
    found = model.entities(long, aggregation="none")
    assert found[-1].end > 0.9 * len(long) and all(long[x.start : x.end] == x.text for x in found)
    with pytest.raises(TensmithError, match="use entities"):
        model.classify("the cat")


@given(st.integers(0, 200), st.integers(1, LIMIT))
def test_each_token_is_labelled_once_by_a_window_that_holds_it(count, room):
    parts = list(windows(count, room))
    assert [n for _, labelled in parts for n in labelled] == list(range(count))
    assert all(set(labelled) <= set(seen) and len(seen) <= room for seen, labelled in parts)


@pytest.mark.parametrize("name", KNOWN)
def test_images_are_prepared_as_each_processor_does(name):
    processor = getattr(transformers, f"{name}ImageProcessorPil")()
    image, recipe = photograph(517, 333), checked_recipe(processor, 3)
    np.testing.assert_allclose(
        recipe.prepare(image, ""), processor(image)["pixel_values"][0], atol=2e-5
    )


def test_a_processor_that_is_not_reproduced_is_refused():
    with pytest.raises(TensmithError, match="does not reproduce"):
        checked_recipe(transformers.PerceiverImageProcessorPil(), 3)


def test_images_as_they_are_saved():
    image, turned = photograph(12, 8), Image.Exif()
    grey, turned[0x0112] = np.asarray(image.convert("L")), 6
    assert np.array_equal(
        read_image(saved(image.rotate(90, expand=True), "PNG", exif=turned), ""), image
    )
    for kind in ("PNG", "TIFF", "PPM"):
        assert np.array_equal(
            read_image(saved(Image.fromarray(grey * np.uint16(257)), kind), ""), grey
        )
    for own, message in (
        (saved(image, "PNG")[:60], "cannot be read as an image"),
        (b"%!PS-Adobe-3.0", "it is none of JPEG"),
        ("https://example.invalid/cat.png", "there is no file"),
        (np.zeros((3, 8, 8), np.float32), r"uint8 array of \[height"),
        (saved(image.convert("F"), "TIFF"), "32-bit values"),
    ):
        with pytest.raises(TensmithError, match=message):
            read_image(own, "it")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["task", "onnx", "command"])
def test_images(way, tmp_path, cli):
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=4, **encoders.SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(folder := tmp_path / "vit")
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    images = [photograph(50, 70), photograph(20, 11).convert("L"), photograph(33, 33).convert("P")]
    wanted = transformers.pipeline("image-classification", str(folder))(images)
    if way == "onnx":
        encoders.to_onnx(folder, "ForImageClassification")
    cli.succeeds("compile", folder) if way != "task" else Classifier(folder).save("vit.tsm")
    model = Classifier("vit.tsm")
    images[0].save("first.png")
    assert_same_labels(
        model.classify([Path("first.png"), np.asarray(images[1]), saved(images[2], "GIF")]), wanted
    )
    assert model.classify(images[0]) == model.classify("first.png")
    assert wanted[0][0]["label"] in cli.succeeds("run", "vit.tsm", "first.png").splitlines()[1]
    cli.succeeds("run", "vit.tsm", "first.png", "-o", "labels.json")
    assert json.loads(Path("labels.json").read_text())[0][0]["label"] == wanted[0][0]["label"]


@pytest.mark.long
def test_published_models():
    sentences = ["Angela Merkel met Tim Cook of Apple in Zurich.", "Xiaoling works at Novartis."]
    ranker, tagger, resnet = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "dslim/bert-base-NER",
        "microsoft/resnet-50",
    )
    with skipping_without_hub():
        scores = cross_encoder(ranker).predict([("Who leads Apple?", x) for x in sentences])
        tagging = transformers.pipeline("token-classification", tagger)
        labels = transformers.pipeline("image-classification", resnet)([photograph(300, 451)])
    np.testing.assert_allclose(
        Reranker(ranker).score("Who leads Apple?", sentences), scores, atol=1e-4
    )
    assert_same_entities(Classifier(tagger), tagging, sentences)
    assert_same_labels(Classifier(resnet).classify([photograph(300, 451)], top_k=5), labels)
    rough = Classifier(
        resnet, precision="int8", calibration=[photograph(n, 300) for n in range(290, 310)]
    )
    assert labels[0][0]["label"] in dict(rough.classify(photograph(300, 451), top_k=5))
