"""Proposals with fields that are computed on first access."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import attrs
import torch

from selftrain import Proposals

_FIELD_NAMES = frozenset(attrs.fields_dict(Proposals))


class LazyProposals(Proposals):
    """Computes fields lazily: Match's loss reads only `cache`, and a teacher not `presence`."""

    @classmethod
    def from_factory(cls, factory: Callable[[], Mapping[str, Any]], **fields: Any) -> Self:
        """Set `fields` now. `factory` returns the others, and will run in the current grad mode."""
        proposals = cls.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(proposals, name, value)
        vars(proposals).update(_factory=factory, _grad_enabled=torch.is_grad_enabled())
        return proposals

    def __getattr__(self, name: str) -> Any:
        """Set the remaining fields. Python calls this only for an attribute that is unset."""
        if name not in _FIELD_NAMES:
            raise AttributeError(f"Proposals has no attribute {name!r}")
        with torch.set_grad_enabled(self._grad_enabled):
            fields = self._factory()
        for field_name, value in fields.items():
            object.__setattr__(self, field_name, value)
        return fields[name]


def get_fields_except(proposals: Proposals, *excluded_names: str) -> dict[str, Any]:
    """Return the fields of `proposals` by name, without `excluded_names`."""
    return {name: getattr(proposals, name) for name in _FIELD_NAMES.difference(excluded_names)}
