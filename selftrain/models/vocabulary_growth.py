"""Adding the new words of a training set to a model that is already trained."""

import contextlib
import copy

import torch
from torch import Tensor, nn

from selftrain.core.backbone import Progress
from selftrain.core.hooks import HookDispatcher
from selftrain.data.preprocessing import Preparation
from selftrain.models.grounder import get_trained_preparation, set_trained_preparation
from selftrain.models.input_batches import create_probe_batch


def resize_trained_modules(
    backbone: nn.Module, old_preparation: Preparation, new_preparation: Preparation
) -> bool:
    """Resize every trained module in `backbone` for `new_preparation`'s vocabulary, in place.

    Trained weights are kept, and new words get the backbone's initialization. A backbone with
    fixed-size embedding tables is unchanged. Returns whether it accepts the new word ids.
    """
    is_resizable = False
    # `build` is third-party code that may fail on a second call, so it is tested on a copy.
    with contextlib.suppress(Exception):
        is_resizable = _resize_modules(copy.deepcopy(backbone), old_preparation, new_preparation)
    return (
        _resize_modules(backbone, old_preparation, new_preparation)
        if is_resizable
        else _accepts_word_ids(backbone, new_preparation)
    )


@torch.no_grad()
def _accepts_word_ids(backbone: nn.Module, preparation: Preparation) -> bool:
    """Try the largest word id on the CPU, where an index error is recoverable."""
    batch = create_probe_batch(preparation, preparation.vocabulary.words[-1])
    batch.word_ids.fill_(len(preparation.vocabulary) - 1)
    try:
        model = HookDispatcher(copy.deepcopy(backbone).cpu().eval())
        model.loss(batch, model.proposals(batch), Progress())
    except Exception:
        return False
    return True


def _resize_modules(
    backbone: nn.Module, old_preparation: Preparation, new_preparation: Preparation
) -> bool:
    trained_modules = list(filter(get_trained_preparation, backbone.modules()))
    resized_flags = [
        _resize_module(module, old_preparation, new_preparation)
        for module in reversed(trained_modules)
    ]
    return all(resized_flags)


def _resize_module(
    module: nn.Module, old_preparation: Preparation, new_preparation: Preparation
) -> bool:
    old_state = module.state_dict()
    frozen_names = {name for name, weight in module.named_parameters() if not weight.requires_grad}
    # The same calls as when a saved model is loaded.
    hooks = HookDispatcher(module).hook
    hooks.build(spec=new_preparation.create_data_spec())
    hooks.export()
    new_state = module.state_dict()
    if new_state.keys() != old_state.keys():
        return False
    state = {
        name: _copy_word_rows(old_state[name], new_state[name], old_preparation, new_preparation)
        for name in new_state
    }
    module.load_state_dict(state)
    for name, weight in module.named_parameters():
        if name in frozen_names:
            weight.requires_grad_(False)
    set_trained_preparation(module, new_preparation)
    return any(new_state[name].shape != old_state[name].shape for name in new_state)


def _copy_word_rows(
    source: Tensor, target: Tensor, old_preparation: Preparation, new_preparation: Preparation
) -> Tensor:
    """Return `target` with the values of `source` at the new ids of their words.

    A dimension that depends on the vocabulary size V is assumed to be k tables of V rows each,
    followed by a fixed number of other rows.
    """
    if source.shape == target.shape:
        return source
    old_size, new_size = len(old_preparation.vocabulary), len(new_preparation.vocabulary)
    added_count, known_id_count = new_size - old_size, 1 + len(old_preparation.vocabulary.words)
    indices = []
    for source_length, target_length in zip(source.shape, target.shape, strict=True):
        table_count, remainder = divmod(target_length - source_length, added_count)
        if remainder or not 0 <= table_count * old_size <= source_length:
            raise ValueError("The shape is not linear in the vocabulary size.")
        rows = torch.arange(source_length)
        # New ids follow the known words of each table, and precede its unknown word.
        preceding_table_counts = ((rows - known_id_count) // old_size + 1).clamp(0, table_count)
        indices.append(rows + added_count * preceding_table_counts)
    result = target.clone()
    result[torch.meshgrid(*indices, indexing="ij")] = source.to(target)
    return result
