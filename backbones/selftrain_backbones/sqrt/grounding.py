"""The grounding branch: the fusion transformer, proposal interaction and scoring network."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftrain import Batch, DataSpec
from selftrain_backbones.layers import (
    Attention,
    DecoderStack,
    Dropout,
    Linear,
    WordEmbedding,
    add_positional_encoding,
    apply_in_float32,
    compute_padding_bias,
)
from selftrain_backbones.sqrt.functional import compute_log_scores, compute_pooling_weights
from selftrain_backbones.sqrt.settings import SQRTSettings

_LEARNED_WORD_SCALE = 30


@attrs.frozen(eq=False)
class TokenSequence:
    """Embedded frames or words, preceded by a [CLS] token."""

    states: Tensor  # (B, 1 + N, d)
    mask: Tensor  # (B, 1 + N), false at padding

    def select_rows(self, rows: Tensor) -> TokenSequence:
        return TokenSequence(self.states.index_select(0, rows), self.mask[rows])


@attrs.frozen(eq=False)
class GroundingOutput:
    """The branch's predictions, with the encoded inputs for reuse on negative pairs."""

    video: TokenSequence
    query: TokenSequence
    centers: Tensor  # (B, K)
    widths: Tensor  # (B, K)
    scores: Tensor  # (B, K, 2): log s


class ProposalInteraction(nn.Module):
    """The proposal-sentence interaction of Eq. 10-11, or its ablation `mode` from Table 6."""

    def __init__(self, mode: str, width: int) -> None:
        super().__init__()
        self.mode = mode
        self.output_dim = width + 2 * (mode == "product-concat")
        if mode == "non-local":
            self.attention = Attention(width, heads=1)
        elif mode != "none":
            self.proposal_layer = nn.Linear(width, width, bias=False)  # W₁
            self.query_layer = nn.Linear(width, width, bias=False)  # W₂
            self.product_layer = nn.Linear(width, width, bias=False)  # W₃

    def forward(
        self, pooled_features: Tensor, query: TokenSequence, centers_and_widths: Tensor
    ) -> Tensor:
        """Map (B, K, d) features and (B, K, 2) centers and widths to (B, K, output_dim) ĝ."""
        if self.mode == "none":
            return pooled_features
        if self.mode == "non-local":
            attention_output: Tensor = self.attention(
                pooled_features, query.states, compute_padding_bias(query.mask)
            )
            return pooled_features + attention_output
        product = self.proposal_layer(pooled_features) * self.query_layer(query.states[:, :1])
        fused_features: Tensor = self.product_layer(product)
        return (
            fused_features
            if self.mode == "product"
            else torch.cat([fused_features, centers_and_widths], dim=2)
        )


class GroundingBranch(nn.Module):
    """A transformer that predicts K Gaussian proposals and scores them against the sentence."""

    def __init__(self, settings: SQRTSettings, spec: DataSpec) -> None:
        super().__init__()
        self.settings = settings
        width, heads, dropout = settings.width, settings.heads, settings.dropout
        self.dropout = Dropout(dropout)
        self.embedding = WordEmbedding(spec, settings.word_width)
        # Storing learned embeddings divided by word_scale multiplies their effective learning rate.
        self.word_scale = _LEARNED_WORD_SCALE if spec.word_vectors is None else 1
        self.embedding.vectors.data /= self.word_scale
        self.word_layer = Linear(self.embedding.embedding_dim, width)
        self.frame_layer = Linear(spec.feature_width, width)
        self.query_token = nn.Parameter(torch.zeros(width))
        self.video_token = nn.Parameter(torch.zeros(width))
        self.encoder = DecoderStack(
            width, heads, settings.text_layers, dropout, causal=False, cross=False
        )
        self.decoder = DecoderStack(width, heads, settings.video_layers, dropout, causal=False)
        self.span_layer = nn.Linear(width, 2 * settings.proposals)
        self.interaction = ProposalInteraction(settings.interaction, width)
        self.classifier, self.ranker = (
            nn.Sequential(
                Linear(self.interaction.output_dim, width), nn.ReLU(), Linear(width, output_dim)
            )
            for output_dim in (2, 1)
        )

    def forward(self, batch: Batch, frames: Tensor) -> GroundingOutput:
        """Predict and score proposals for the batch's sentences in (B, T, D) `frames`."""
        video = _prepend_token(
            self.video_token, self.frame_layer(self.dropout(frames)), batch.frame_mask
        )
        if self.settings.frame_positions:
            video = TokenSequence(add_positional_encoding(video.states), video.mask)
        vectors = self.dropout(self.embedding(batch.word_ids) * self.word_scale)
        words = _prepend_token(self.query_token, self.word_layer(vectors), batch.word_mask)
        query_states = self.encoder(
            add_positional_encoding(words.states), compute_padding_bias(words.mask)
        )
        return self.predict_proposals(video, TokenSequence(query_states, words.mask))

    def predict_proposals(self, video: TokenSequence, query: TokenSequence) -> GroundingOutput:
        """Eq. 5-7 and 10-14, on an embedded video and an encoded query."""
        fused_states = self.decoder(
            video.states,
            compute_padding_bias(video.mask),
            query.states,
            compute_padding_bias(query.mask),
        )
        centers_and_widths = (
            apply_in_float32(self.span_layer, fused_states[:, 0]).sigmoid().unflatten(1, (-1, 2))
        )
        centers, widths = centers_and_widths.unbind(dim=2)
        weights = compute_pooling_weights(
            centers, widths, video.mask[:, 1:], sigma=self.settings.sigma
        )
        proposal_features = self.interaction(
            F.pad(weights, (1, 0)) @ fused_states, query, centers_and_widths
        )
        scores = compute_log_scores(
            self.classifier(proposal_features), self.ranker(proposal_features)
        )
        return GroundingOutput(video, query, centers, widths, scores)


def _prepend_token(token: Tensor, states: Tensor, mask: Tensor) -> TokenSequence:
    token_states = token.to(states.dtype).expand(len(states), 1, -1)
    return TokenSequence(torch.cat([token_states, states], dim=1), F.pad(mask, (1, 0), value=True))
