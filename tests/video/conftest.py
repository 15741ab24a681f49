import pytest


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """Redirect the feature cache of `locate` to `tmp_path`."""
    import huggingface_hub.constants  # noqa: F401  (resolves its cache path at import time)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "selftrain"


@pytest.fixture(scope="session")
def siglip_directory(tmp_path_factory):
    from tests.tiny_encoders import create_siglip_model

    return create_siglip_model(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def sentence_encoder_directory(tmp_path_factory):
    from tests.tiny_encoders import create_sentence_encoder

    return create_sentence_encoder(tmp_path_factory.mktemp("sentence_encoder"))
