"""The processes of a run. With one process, every collective is a no-op."""

import atexit
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence

import attrs
import torch
import torch.distributed as dist
from torch import Tensor, nn

from selftrain.errors import InputError, TrainingError

SAME_INPUTS_HINT = "Pass the complete dataset and the same settings to every process."
# gloo raises a plain RuntimeError for both local and transport errors.
_TRANSPORT_ERROR = re.compile(
    r"gloo/transport|by peer|connection (closed|reset|refused)|broken pipe|timed out|remote proc",
    re.IGNORECASE,
)


@contextlib.contextmanager
def _wrap_distributed_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistNetworkError) or _TRANSPORT_ERROR.search(str(error))):
            raise
        detail = str(error).partition("\n")[0][:200]
        raise TrainingError(
            f"Another process of this run has stopped or is unreachable ({detail}). See its error "
            "output for the cause. --resume continues from the last checkpoint."
        ) from error


def _get_backend_device_types() -> list[str]:
    """Return the device types that the process group can communicate, from "cpu:gloo,cuda:nccl"."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]


@attrs.frozen
class DistributedContext:
    """This process's rank, and the collective operations of a data-parallel run."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> DistributedContext:
        """Join the group that `torchrun` describes, or the one that the user has started."""
        is_initialized = dist.is_available() and dist.is_initialized()
        if not is_initialized and int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        if device.type == "cuda":
            torch.cuda.set_device(device)  # otherwise NCCL uses GPU 0 for every rank's objects
        if not is_initialized:
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        if dist.get_world_size() > 1 and device.type not in _get_backend_device_types():
            raise InputError(
                f"The process group's backend {dist.get_backend_config()} cannot communicate "
                f'tensors on {device}. Call init_process_group("cpu:gloo,cuda:nccl"), or choose '
                "another device."
            )
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that writes files and reports."""
        return self.rank == 0

    def shard_items[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's shard. The shards partition `items`."""
        return items[self.rank :: self.world_size]

    def reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum over the processes, in place."""
        if self.world_size > 1:
            with _wrap_distributed_errors():
                dist.all_reduce(tensor)
        return tensor

    def reduce_any(self, flag: bool) -> bool:
        """Return the OR of `flag` over the processes. It also serves as a barrier."""
        return self.reduce_flags([flag])[0]

    def reduce_flags(self, flags: Sequence[bool]) -> list[bool]:
        """Return the elementwise OR of `flags` over the processes."""
        if self.world_size == 1:
            return list(flags)
        device_types = _get_backend_device_types()
        # Reading the result from a GPU would synchronize it.
        device = "cpu" if "cpu" in device_types else device_types[0]
        counts = self.reduce_sum(torch.tensor([int(flag) for flag in flags], device=device))
        return [count > 0 for count in counts.tolist()]

    def gather[T](self, value: T) -> list[T]:
        """Return every process's picklable `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with _wrap_distributed_errors():
                dist.all_gather_object(values, value)
        return values

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's picklable `value`."""
        values = [value]
        if self.world_size > 1:
            with _wrap_distributed_errors():
                dist.broadcast_object_list(values, src=0)
        return values[0]

    @torch.no_grad()
    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` in place with rank 0's values."""
        if self.world_size == 1:
            return
        tensors = list(tensors)
        # gloo aborts the process when it is sent more than it expects.
        if len(set(self.gather(tuple((tensor.shape, tensor.dtype) for tensor in tensors)))) > 1:
            raise InputError(
                f"The processes have built models of different sizes. {SAME_INPUTS_HINT}"
            )
        for tensor in tensors:
            if tensor.layout != torch.strided:
                tensor.copy_(self.broadcast_object(tensor.detach().cpu()))
                continue
            # A broadcast ignores strides, and gloo supports only some dtypes.
            received_tensor = tensor.clone(memory_format=torch.contiguous_format)
            received_bytes = received_tensor.view(-1).view(torch.uint8)
            local_bytes = received_bytes.clone()
            with _wrap_distributed_errors():
                dist.broadcast(received_bytes, src=0)
            if not received_bytes.equal(local_bytes):  # an expanded tensor cannot be written
                tensor.copy_(received_tensor)

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Replace each gradient by its mean over the processes, counting a missing one as zero.

        A gradient that every process lacks stays None, so the optimizer skips its parameter as in
        a single process. DDP is unsuitable: hooks bypass `forward`, and updates differ.
        """
        if self.world_size == 1 or not parameters:
            return
        flags = self.reduce_flags(
            [
                parameter.grad is not None and parameter.grad.is_sparse == is_sparse
                for parameter in parameters
                for is_sparse in (False, True)
            ]
        )
        dense_parameters = []
        for parameter, is_dense, is_sparse in zip(parameters, flags[::2], flags[1::2], strict=True):
            if is_dense:
                dense_parameters.append(parameter)
            elif is_sparse:
                self._average_sparse_gradient(parameter)
        if dense_parameters:
            self._average_dense_gradients(dense_parameters)

    def _average_dense_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            for parameter in parameters
        ]
        flat_gradient = (
            self.reduce_sum(torch.cat([gradient.flatten() for gradient in gradients]))
            / self.world_size
        )
        for parameter, gradient_chunk in zip(
            parameters,
            flat_gradient.split([parameter.numel() for parameter in parameters]),
            strict=True,
        ):
            parameter.grad = torch.empty_like(parameter).copy_(gradient_chunk.view(parameter.shape))

    def _average_sparse_gradient(self, parameter: nn.Parameter) -> None:
        """NCCL has no sparse all-reduce, so the gradients are gathered as objects."""
        local_gradient = None if parameter.grad is None else parameter.grad.coalesce().cpu()
        first_gradient, *other_gradients = (
            gradient for gradient in self.gather(local_gradient) if gradient is not None
        )
        mean_gradient = sum(other_gradients, first_gradient) / self.world_size
        parameter.grad = mean_gradient.coalesce().to(parameter.device)
