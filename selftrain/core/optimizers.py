"""Optimizers that do not import torch's compiler, which takes as long as importing torch."""

import inspect

import torch
from torch.optim import LBFGS, Adam, Optimizer


class _EagerOptimizer(Optimizer):
    """`Optimizer` without the decorators that only `torch.compile` needs."""

    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    zero_grad = inspect.unwrap(Optimizer.zero_grad)


class EagerAdam(_EagerOptimizer, Adam):
    """`torch.optim.Adam`, for a step that is never compiled."""

    step = torch.no_grad()(inspect.unwrap(Adam.step))


class EagerLBFGS(_EagerOptimizer, LBFGS):
    """`torch.optim.LBFGS`, for a step that is never compiled."""
