"""Feature extraction and moment localization for video files. Requires the `video` extra."""

DEFAULT_EXTRACTOR = "huggingface"
DEFAULT_SPEECH_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_WHISPER_MODEL = "openai/whisper-small"
DEFAULT_FPS = 1.0
DEFAULT_BATCH_SIZE = 16
