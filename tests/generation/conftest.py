import language_models
import pytest

from tensmith.tasks import Generator


@pytest.fixture(scope="session")
def llama():
    return language_models.network("llama", tie_word_embeddings=True)


@pytest.fixture(scope="session")
def words():
    return language_models.tokenizer()


@pytest.fixture(scope="session")
def saved(llama, words, tmp_path_factory):
    path = tmp_path_factory.mktemp("generator") / "llama.tsm"
    Generator(llama, tokenizer=words).save(path)
    return path


@pytest.fixture
def llm(saved):
    return Generator(saved)
