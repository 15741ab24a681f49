"""A self-training round on the CPL baseline, with teacher inference at every step."""

import copy

import attrs
import torch

from benchmarks.plain.cpl import create_gaussian_masks
from benchmarks.plain.cpl_network import apply_optimizer_step, sample_masked_words

DROPOUT_PASS_COUNT, STRONG_VIEW_COUNT = 5, 2


def mask_frames(batch, frames):
    keep_mask = torch.rand(*frames.shape[:2], 1, device=frames.device) >= 0.1
    return attrs.evolve(batch, frames=frames * keep_mask)


def create_strong_view(batch):
    """Return a stretched, shifted and masked view, and the (B, 1) scale and start of its crop."""
    batch_size, frame_count, _ = batch.frames.shape
    scale = 1 + 0.5 * torch.rand(batch_size, 1, device=batch.frames.device)
    start = 0.5 * torch.rand_like(scale) - 0.25
    times = (torch.arange(frame_count, device=scale.device) + 0.5) / frame_count / scale + start
    frame_indices = (times * frame_count).long().clamp(0, frame_count - 1)
    frames = torch.stack(
        [video[indices] for video, indices in zip(batch.frames, frame_indices, strict=True)]
    )
    return mask_frames(batch, frames), scale, start


def predict_best_span(model, batch):
    outputs = model(batch, sample_masked_words(batch))
    best_indices = outputs["error_proposals"].argmin(dim=1, keepdim=True)
    center, width = (
        outputs["centres"].gather(1, best_indices),
        outputs["widths"].gather(1, best_indices),
    )
    return torch.cat([center - width / 2, center + width / 2], dim=1).clamp(0, 1), outputs


@torch.no_grad()
def predict_with_mc_dropout(teacher, weak_view):
    sampled_spans = torch.stack(
        [predict_best_span(teacher, weak_view)[0] for _ in range(DROPOUT_PASS_COUNT)]
    )
    return sampled_spans.mean(dim=0), sampled_spans.var(dim=0, correction=0).sum(
        dim=1, keepdim=True
    )


def compute_reconstruction_losses(model, weak_view, teacher_span, student_span):
    """Return the scalar sum of Eq. 6 and Eq. 7 for two (B, 2) spans."""
    start, end = student_span.split(1, dim=1)
    starts = torch.cat([teacher_span[:, :1], start, 0 * start, end], dim=1)
    ends = torch.cat([teacher_span[:, 1:], end, start, 0 * end + 1], dim=1)
    masks = create_gaussian_masks(
        (starts + ends) / 2, ends - starts, weak_view.frames.shape[1] // 4, 9
    )
    _, frames, words = model.encode_inputs(
        weak_view.frames, weak_view.frame_mask, weak_view.word_ids
    )
    words = model.mask_words(words, sample_masked_words(weak_view))
    teacher_errors, student_errors, negative_errors = model.compute_errors(
        model.fc_comp, frames, words, weak_view.word_ids, masks
    ).split([1, 1, 2], dim=1)
    ranking_loss = (teacher_errors - student_errors + 0.1).relu().mean() + (
        student_errors - negative_errors + 0.15
    ).relu().mean()
    return ranking_loss + (teacher_errors + student_errors).mean()


def compute_student_loss(student, teacher, batch):
    weak_view = mask_frames(batch, batch.frames)
    target_span, uncertainty = predict_with_mc_dropout(teacher, weak_view)
    loss = 0
    for view_index in range(STRONG_VIEW_COUNT):
        view, scale, start = create_strong_view(batch)
        span, outputs = predict_best_span(student, view)
        distances = (span - ((target_span - start) * scale).clamp(0, 1)).abs()
        loss = loss + 10 * (uncertainty.sigmoid() * distances).sum(dim=1).mean() / STRONG_VIEW_COUNT
        if view_index == 0:
            original_time_span = (span / scale + start).clamp(0, 1)
            loss = (
                loss
                + student.compute_losses(outputs)["loss"]
                + compute_reconstruction_losses(student, weak_view, target_span, original_time_span)
            )
    return loss


def compute_teacher_loss(student, teacher, batch):
    weak_view = mask_frames(batch, batch.frames)
    _, uncertainty = predict_with_mc_dropout(teacher, weak_view)
    with torch.no_grad():
        views = [create_strong_view(batch) for _ in range(STRONG_VIEW_COUNT)]
        spans = [
            predict_best_span(student, view)[0] / scale + start for view, scale, start in views
        ]
        target_span = torch.stack(spans).clamp(0, 1).mean(dim=0)
    span, outputs = predict_best_span(teacher, weak_view)
    consistency_loss = ((2 * uncertainty).sigmoid() * (span - target_span).abs()).sum(dim=1).mean()
    return (
        teacher.compute_losses(outputs)["loss"]
        + 10 * consistency_loss
        + compute_reconstruction_losses(teacher, weak_view, span, target_span)
    )


def create_plain_round_fn(student):
    """Return a function that runs three student steps and one teacher step on a batch."""
    teacher = copy.deepcopy(student)
    optimizers = [torch.optim.Adam(model.parameters(), lr=4e-4) for model in (student, teacher)]

    def run_round(batch):
        for _ in range(3):
            apply_optimizer_step(optimizers[0], compute_student_loss(student, teacher, batch))
        apply_optimizer_step(optimizers[1], compute_teacher_loss(student, teacher, batch))

    return run_round
