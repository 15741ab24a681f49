"""The network of CPL and CNM: video and text transformers, shared by two passes."""

import attrs
import torch
from torch import Tensor, nn

from selftrain import Batch, DataSpec, create_bounded_field
from selftrain_backbones.layers.attention import compute_padding_bias
from selftrain_backbones.layers.dropout import Dropout
from selftrain_backbones.layers.embeddings import WordEmbedding, add_positional_encoding
from selftrain_backbones.layers.linear import Linear
from selftrain_backbones.layers.transformer import DecoderStack, validate_width

_MASK_EPSILON = 1e-10
_LABEL_SMOOTHING = 0.1
# Masks are cropped in groups of this many activations per layer, which fit in a CPU's cache.
_GROUP_ELEMENT_COUNT = 2**19


@attrs.frozen
class NetworkSettings:
    """Settings of `ReconstructionNetwork`. The defaults are the published values.

    Attributes:
        width: Hidden dimension d.
        heads: Number of attention heads.
        video_layers: Depth of the video transformer.
        text_layers: Depth of the text transformer.
        dropout: Dropout probability on word embeddings and in the transformers.
        frame_dropout: Dropout probability on the input features.
        frames: Number of frames T to which each video is resampled.
        kept_frames: Maximum number of frames in the reconstruction pass.
        word_width: Dimension of learned word embeddings.
        frame_positions: Whether the proposal pass adds a positional encoding to the frames.
        causal_video: Whether the video transformer is causal.
        locate_by_content: Whether proposals come from attention over all frames, instead of from
            the last state. See `SpanLayer`.

    Raises:
        InputError: If a value is out of range, or `width` is odd or not a multiple of `heads`.
    """

    width: int = create_bounded_field(256, 4, 8192)
    heads: int = create_bounded_field(4, 1)
    video_layers: int = create_bounded_field(3, 1, 64)
    text_layers: int = create_bounded_field(3, 1, 64)
    dropout: float = create_bounded_field(0.1, 0, 0.99)
    frame_dropout: float = create_bounded_field(0.1, 0, 0.99)
    frames: int = create_bounded_field(200, 2, 4096)
    kept_frames: int = create_bounded_field(50, 2)
    word_width: int = create_bounded_field(300, 1, 8192)
    frame_positions: bool = False
    causal_video: bool = True
    locate_by_content: bool = False

    def __attrs_post_init__(self) -> None:
        validate_width(self.width, self.heads)

    @property
    def mask_length(self) -> int:
        """Number of frames S in the reconstruction pass, and so the length of a mask."""
        return min(self.kept_frames, self.frames)


@attrs.frozen(eq=False)
class ReconstructionInputs:
    """The mask-independent inputs of the reconstruction pass, shared by all masks of a batch.

    Attributes:
        frames: (B, 1, S, d) embedded, subsampled frames.
        words: (B, 1, L + 1, d) the start token, then the partly masked words.
        token_mask: (B, L + 1) bool tensor, False at padding.
        targets: (B, L + 1) the word id to predict at each position; 0 is the end token.
    """

    frames: Tensor
    words: Tensor
    token_mask: Tensor
    targets: Tensor


class ReconstructionNetwork(nn.Module):
    """Encodes a video conditioned on a sentence, and reconstructs the sentence from masked frames.

    Args:
        settings: Sizes and dropout probabilities.
        spec: The `DataSpec` passed to the `build` hook.
        min_mask_weight: On a CPU, large batches skip the frames whose weight, relative to their
            mask's maximum, is below this. Those weights get no gradient. 0 skips no frame.

    Attributes:
        hidden_vector: The learned embedding of the mask token.
    """

    def __init__(
        self, settings: NetworkSettings, spec: DataSpec, min_mask_weight: float = 0.0
    ) -> None:
        super().__init__()
        self.settings, self.min_mask_weight = settings, min_mask_weight
        width, heads, dropout = settings.width, settings.heads, settings.dropout
        self.dropout = Dropout(dropout)
        self.frame_dropout = Dropout(settings.frame_dropout)
        self.embedding = WordEmbedding(spec, settings.word_width)
        self.start_vector = nn.Parameter(torch.zeros(self.embedding.embedding_dim))
        self.hidden_vector = nn.Parameter(torch.zeros(self.embedding.embedding_dim))
        self.frame_layer = Linear(spec.feature_width, width)
        self.word_layer = Linear(self.embedding.embedding_dim, width)
        self.video_stack = DecoderStack(
            width, heads, settings.video_layers, dropout, causal=settings.causal_video
        )
        self.text_stack = DecoderStack(width, heads, settings.text_layers, dropout)
        self.vocabulary_layer = Linear(width, spec.vocabulary_size)

    def embed_frames(self, frames: Tensor) -> Tensor:
        """Apply dropout to (B, T, D) features and project them to (B, T, d)."""
        embeddings: Tensor = self.frame_layer(self.frame_dropout(frames))
        return embeddings

    def embed_words(self, batch: Batch) -> Tensor:
        """Return (B, L + 1, d) embeddings of the start token and the words, without positions."""
        start_embeddings = self.start_vector.expand(len(batch), 1, -1)
        vectors = torch.cat([start_embeddings, self.embedding(batch.word_ids)], dim=1)
        embeddings: Tensor = self.word_layer(self.dropout(vectors))
        return embeddings

    def subsample_frames(self, frames: Tensor) -> Tensor:
        """Select (B, S, ...) from (B, T, ...) `frames`, at indices ⌊linspace(0, T - 1, S)⌋."""
        mask_length = self.settings.mask_length
        indices = torch.arange(mask_length, device=frames.device)
        return frames.index_select(1, indices * (frames.shape[1] - 1) // (mask_length - 1))

    def encode_video(
        self,
        batch: Batch,
        frames: Tensor,
        words: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Run the proposal pass: the video transformer cross-attends to the encoded sentence.

        Args:
            batch: Provides the word padding mask.
            frames: (B, T, d) from `embed_frames`.
            words: (B, L + 1, d) from `embed_words`.
            bias: (T,) or (B, T) self-attention bias of each frame.

        Returns:
            (B, T, d) states with `locate_by_content`, and otherwise the last state, (B, 1, d).
        """
        sentence_states = self.text_stack(add_positional_encoding(words))
        if self.settings.frame_positions:
            frames = add_positional_encoding(frames)
        last_only = not self.settings.locate_by_content
        states: Tensor = self.video_stack(
            frames,
            bias,
            sentence_states,
            compute_padding_bias(_get_token_mask(batch)),
            last_only=last_only,
        )
        return states

    def prepare_inputs(
        self, batch: Batch, frames: Tensor, words: Tensor, masked_words: Tensor
    ) -> ReconstructionInputs:
        """Mask words and collect the inputs of `compute_errors`.

        Args:
            batch: Provides the target word ids.
            frames: (B, S, d) embedded frames, after `subsample_frames`.
            words: (B, L + 1, d) from `embed_words`.
            masked_words: (B, L) bool tensor, True at words to replace with the mask token.

        Returns:
            Inputs that any number of `compute_errors` calls can share.
        """
        mask_embedding = self.word_layer(self.hidden_vector)
        words = torch.where(
            nn.functional.pad(masked_words, (1, 0))[..., None], mask_embedding, words
        )
        return ReconstructionInputs(
            frames=frames[:, None],
            words=add_positional_encoding(words)[:, None],
            token_mask=_get_token_mask(batch),
            targets=nn.functional.pad(batch.word_ids, (0, 1)),
        )

    def compute_errors(self, inputs: ReconstructionInputs, masks: Tensor) -> Tensor:
        """Run the reconstruction pass under each mask.

        Activations that precede the first use of a mask broadcast over M and are computed once.

        Args:
            inputs: From `prepare_inputs`.
            masks: (B, M, S) non-negative attention weights of the frames. All ones selects the
                whole video.

        Returns:
            (B, M) errors E(m): the label-smoothed cross-entropy in nats, averaged over the words
            and the end token. They are differentiable with respect to `masks`.
        """
        group_size = max(_GROUP_ELEMENT_COUNT // inputs.frames[0].numel(), 1)
        if not (self.min_mask_weight and masks.is_cpu and masks[..., 0].numel() > group_size):
            return self._reconstruct_words(inputs, masks)
        flat_masks = masks.flatten(0, 1)
        is_negligible = flat_masks < self.min_mask_weight * flat_masks.amax(dim=1, keepdim=True)
        frame_counts = (~is_negligible).sum(dim=1)
        order = frame_counts.argsort(stable=True)
        errors = [
            self._reconstruct_words(
                *_crop_to_masks(
                    inputs, group // masks.shape[1], flat_masks[group], int(frame_counts[group[-1]])
                )
            )
            for group in order.split(group_size)
        ]
        return torch.cat(errors)[order.argsort()].view(masks.shape[:2])

    def _reconstruct_words(self, inputs: ReconstructionInputs, masks: Tensor) -> Tensor:
        """Return the (B, M) errors under (B, M, S) masks, from all S frames."""
        # Multiplying attention weights by m and renormalizing equals adding log m to the logits.
        bias = (masks + _MASK_EPSILON).log()
        video_states = self.video_stack(inputs.frames, bias)
        states = (
            self.text_stack(inputs.words, None, video_states, bias).transpose(1, 2).flatten(0, 1)
        )
        token_mask = inputs.token_mask
        # Skip padding in the vocabulary layer on a CPU. On a GPU, boolean indexing synchronizes.
        indices = torch.arange(token_mask.numel(), device=token_mask.device)
        indices = indices[token_mask.flatten()] if token_mask.is_cpu else indices
        logits = self.vocabulary_layer(states.index_select(0, indices))  # (N, M, V)
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1).float(),
            inputs.targets.flatten()[indices, None].expand(logits.shape[:2]).flatten(),
            label_smoothing=_LABEL_SMOOTHING,
            reduction="none",
        ).view(logits.shape[:2])
        padded_losses = losses.new_zeros(states.shape[:2]).index_copy(0, indices, losses)
        token_weights = token_mask / token_mask.sum(dim=1, keepdim=True)
        return (padded_losses.view(*token_mask.shape, -1) * token_weights[..., None]).sum(dim=1)


def _crop_to_masks(
    inputs: ReconstructionInputs, rows: Tensor, masks: Tensor, frame_count: int
) -> tuple[ReconstructionInputs, Tensor]:
    """Keep the `frame_count` frames of highest weight, in order, of each of (N, S) `masks`.

    Returns the inputs of the masks' (N,) batch `rows`, and (N, 1, frame_count) masks.
    """
    frame_indices = masks.topk(frame_count, dim=1).indices.sort(dim=1).values
    flat_indices = rows[:, None] * masks.shape[1] + frame_indices
    frames = inputs.frames.flatten(0, 2).index_select(0, flat_indices.flatten())
    cropped_inputs = ReconstructionInputs(
        frames=frames.view(len(rows), 1, frame_count, -1),
        words=inputs.words.index_select(0, rows),
        token_mask=inputs.token_mask[rows],
        targets=inputs.targets[rows],
    )
    return cropped_inputs, masks.gather(1, frame_indices)[:, None]


def _get_token_mask(batch: Batch) -> Tensor:
    """Return a (B, L + 1) mask, True at the start token and at non-padding words."""
    return nn.functional.pad(batch.word_mask, (1, 0), value=True)
