import pytest

from tests.support.models import save_tiny


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its layers do not divide by two, its embeddings are tied, and its context outlasts any test."""
    options = {"num_hidden_layers": 3, "tie_word_embeddings": True, "max_position_embeddings": 1 << 17}
    return save_tiny(tmp_path_factory.mktemp("staged"), **options)
