"""Conversion of a published CPL or CNM checkpoint to a backbone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from selftrain import DataSpec
from selftrain_backbones.cnm import CNM
from selftrain_backbones.cpl import CPL
from selftrain_backbones.layers import PUBLISHED_MASK_LENGTH

_PARAMETER_NAME_MAP = {
    "frame_fc": "network.frame_layer",
    "word_fc": "network.word_layer",
    "start_vec": "network.start_vector",
    "mask_vec": "network.hidden_vector",
    "pred_vec": "summary_vector",
    "fc_comp": "network.vocabulary_layer",
    "fc_rec": "network.vocabulary_layer",
    "fc_gauss": "span_layer",
    "fc_mask_gen": "span_layer",
    "trans": "network",
    "decoder1": "video_stack",
    "decoder2": "text_stack",
    "decoder_layers": "layers",
    "self_attn": "self_attention",
    "encoder_attn": "cross_attention",
    "in_proj_weight": "project.weight",
    "in_proj_bias": "project.bias",
    "out_proj": "output",
    "self_attn_layer_norm": "self_norm",
    "encoder_attn_layer_norm": "cross_norm",
    "final_layer_norm": "final_norm",
    "fc1": "expand",
    "fc2": "contract",
}


def convert_parameter_name(published_name: str) -> str:
    """Return the `state_dict` key of a published parameter name."""
    return ".".join(_PARAMETER_NAME_MAP.get(part, part) for part in published_name.split("."))


def convert_checkpoint(checkpoint: Mapping[str, Any], word_vectors: Tensor) -> CPL | CNM:
    """Build the backbone of `checkpoint`, with its weights and (V, E) `word_vectors`."""
    config = checkpoint["config"]
    model_config, loss_config = config["model"]["config"], config["loss"]
    transformer_config, frame_count = (
        model_config["DualTransformer"],
        config["dataset"]["max_num_frames"],
    )
    shared_settings = {
        "width": model_config["hidden_size"],
        "heads": transformer_config["num_heads"],
        "video_layers": transformer_config["num_decoder_layers1"],
        "text_layers": transformer_config["num_decoder_layers2"],
        "dropout": model_config["dropout"],
        "frame_dropout": model_config["dropout"],
        "frames": frame_count,
        "kept_frames": frame_count // 4,
        "max_words": config["dataset"]["max_num_words"],
        "vocabulary": len(word_vectors) - 1,
    }
    backbone: CPL | CNM
    if config["model"]["name"] == "CPL":
        backbone = CPL(
            "charades",
            proposals=model_config["num_props"],
            sigma=model_config["sigma"],
            gamma=model_config["gamma"],
            # Cancel the rescaling of λ by the mask length, which the published code lacks.
            overlap=loss_config["lambda"] * (frame_count // 4) / PUBLISHED_MASK_LENGTH,
            whole_margin=loss_config["margin_1"],
            negative_margin=loss_config["margin_2"],
            ranking_weight=loss_config["alpha_1"],
            diversity_weight=loss_config["alpha_2"],
            **shared_settings,
        )
    else:
        backbone = CNM(
            "charades",
            sharpness=model_config["alpha"],
            max_width=model_config["max_width"],
            whole_margin=loss_config["beta_1"],
            negative_margin=loss_config["beta_2"],
            **shared_settings,
        )
    with torch.device("meta"):  # allocate nothing until the weight shapes are verified
        backbone.build(DataSpec(model_config["frames_input_size"], len(word_vectors), word_vectors))
    weights = {
        convert_parameter_name(name): value
        for name, value in checkpoint["model_parameters"].items()
    }
    weights["network.embedding.vectors"] = word_vectors
    backbone.load_state_dict({name: value.float() for name, value in weights.items()}, assign=True)
    return backbone
