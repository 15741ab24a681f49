"""Tiny Hugging Face models with random weights, saved to a directory for offline tests."""

import string
import tempfile
from pathlib import Path

import torch

EMBEDDING_DIM = 16  # shared by all models
MAX_TOKEN_COUNT = 32
IMAGE_SIZE = 32
_TRANSFORMER_CONFIG = {
    "hidden_size": EMBEDDING_DIM,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
_TOKENS = [*_SPECIAL_TOKENS, *string.ascii_letters, *string.digits, " "]
_TEXT_CONFIG = _TRANSFORMER_CONFIG | {
    "vocab_size": len(_TOKENS),
    "max_position_embeddings": MAX_TOKEN_COUNT,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
_VISION_CONFIG = _TRANSFORMER_CONFIG | {"image_size": IMAGE_SIZE, "patch_size": 8}


def create_sentence_encoder(directory):
    """Save a BERT, to be mean pooled as sentence-transformers does."""
    from transformers import BertConfig, BertModel

    return _save_model(directory, BertModel, BertConfig(**_TEXT_CONFIG))


def create_t5_encoder(directory):
    """Save a T5 encoder, which has no limit on positions in its configuration."""
    from transformers import T5Config, T5EncoderModel

    config = T5Config(
        vocab_size=len(_TOKENS), d_model=EMBEDDING_DIM, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    return _save_model(directory, T5EncoderModel, config)


def create_sentence_transformer(
    directory, create_base=create_sentence_encoder, pooling="mean", dense_dim=None, prompt=None
):
    """Save a model with modules.json."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    with tempfile.TemporaryDirectory() as base_directory, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        modules = [Transformer(create_base(base_directory)), Pooling(EMBEDDING_DIM, pooling)]
        modules += [Dense(EMBEDDING_DIM, dense_dim)] if dense_dim else []
        prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
        model = SentenceTransformer(modules=modules, device="cpu", **prompts)
        model.save(str(directory), create_model_card=False)
    return str(directory)


def perturb_weights(directory):
    """Change a model's weights in place, as fine-tuning would."""
    from safetensors.torch import load, save

    path = Path(directory, "model.safetensors")
    weights = {name: value.flip(0).contiguous() for name, value in load(path.read_bytes()).items()}
    path.unlink()  # a loaded model may map the file
    path.write_bytes(save(weights, metadata={"format": "pt"}))


def create_clip_model(directory):
    """Save a CLIP with both towers, a tokenizer and an image processor."""
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

    image_processor = CLIPImageProcessor(size={"shortest_edge": IMAGE_SIZE}, crop_size=IMAGE_SIZE)
    image_processor.save_pretrained(directory)
    config = CLIPConfig(
        text_config=_TEXT_CONFIG, vision_config=_VISION_CONFIG, projection_dim=EMBEDDING_DIM
    )
    return _save_model(directory, CLIPModel, config)


def create_siglip_model(directory):
    """Save a SigLIP with both towers, a tokenizer and an image processor."""
    from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel

    SiglipImageProcessor(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}).save_pretrained(
        directory
    )
    config = SiglipConfig(text_config=_TEXT_CONFIG, vision_config=_VISION_CONFIG)
    return _save_model(directory, SiglipModel, config, input_names=["input_ids"])


def _save_model(directory, model_class, config, input_names=("input_ids", "attention_mask")):
    """Save the model and a character-level tokenizer, and return the directory as a string."""
    from tokenizers import Tokenizer, models, processors
    from transformers import PreTrainedTokenizerFast

    token_ids = {token: index for index, token in enumerate(_TOKENS)}
    tokenizer = Tokenizer(models.BPE(token_ids, merges=[], unk_token="[UNK]"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        unk_token="[UNK]",
        model_max_length=MAX_TOKEN_COUNT,
        model_input_names=list(input_names),
    ).save_pretrained(directory)
    with torch.random.fork_rng(devices=[]):
        model = model_class(config)
    # PyTorch's initializers are not reproducible across versions.
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim > 1:
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = noise / weight[0].numel() ** 0.5
        elif weight.numel() > 1 and weight.std() > 0:
            weight.data.zero_()
    model.save_pretrained(directory)
    return str(directory)
