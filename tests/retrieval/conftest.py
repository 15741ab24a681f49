import pytest


@pytest.fixture(scope="session")
def demo_model_and_test_set():
    """Match, trained on the synthetic data, and the test set of 20 videos."""
    from selftrain import SelfTrainer
    from selftrain.data.synthetic import create_demo_data

    train, test = create_demo_data(train_videos=100, test_videos=20)
    return SelfTrainer("match", recipe="backbone", device="cpu", quiet=True).fit(train), test
