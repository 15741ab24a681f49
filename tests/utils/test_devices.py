"""Device selection and GPU code paths, with torch's CUDA calls mocked."""

import signal
import threading

import attrs
import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from selftrain import InputError, Schedule
from selftrain.experiments import run
from selftrain.training.checkpoint_io import read_checkpoint, write_checkpoint
from selftrain.training.distributed import DistributedContext
from selftrain.utils import devices
from tests.toys import EventRecorder, Toy, create_toy_data, fit_toy_model, has_equal_weights

TRAIN, TEST = create_toy_data()


class FakeCuda(TorchFunctionMode):
    """Creates CUDA tensors on the CPU, and records the requested devices and copies."""

    def __init__(self, has_kernels=True):
        super().__init__()
        self.has_kernels, self.devices, self.copies, self._pinned_tensors = has_kernels, [], [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.pin_memory:
            self._pinned_tensors.append(args[0].clone())
            return self._pinned_tensors[-1]
        if func is torch.Tensor.to:
            is_pinned = any(args[0] is tensor for tensor in self._pinned_tensors)
            self.copies.append((is_pinned, kwargs.get("non_blocking", False)))
            return args[0]
        if str(kwargs.get("device")).startswith("cuda"):
            self.devices.append(str(kwargs.pop("device")))
            if not self.has_kernels and func is not torch.empty:
                raise RuntimeError("CUDA error: no kernel image is available for execution")
        return func(*args, **kwargs)


@pytest.mark.parametrize("device", ["meta", "mps", "xpu"])
def test_unsupported_device_type_is_rejected_before_training(tmp_path, device):
    with pytest.raises(InputError, match=f"'{device}' is not supported.*--device cpu"):
        fit_toy_model(device=device, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_gpu_without_kernels_is_rejected():
    with FakeCuda(has_kernels=False), pytest.raises(InputError, match="no kernel image"):
        devices.choose_device("cuda:0")


def test_default_gpu_is_local_rank_or_else_current_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with FakeCuda():
        assert devices.choose_device("cuda").index == 2
        monkeypatch.setenv("LOCAL_RANK", "0")
        assert devices.choose_device("cuda").index == 0


def test_bfloat16_support_is_read_from_selected_gpu(monkeypatch, get_current_gpu_index):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: get_current_gpu_index() == 0)
    assert [devices.has_bfloat16(torch.device("cuda", index)) for index in (0, 1)] == [True, False]


def test_cuda_is_initialized_before_peak_memory_is_reset(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "init", lambda: calls.append("init"))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: calls.append("reset"))
    run.reset_peak_memory(torch.device("cuda:0"))
    assert calls == ["init", "reset"]


@pytest.mark.parametrize(
    ("backend_config", "expected_devices"), [("cuda:nccl", ["cuda"]), ("cpu:gloo,cuda:nccl", [])]
)
def test_flags_are_reduced_on_device_that_backend_supports(
    monkeypatch, backend_config, expected_devices
):
    monkeypatch.setattr(dist, "get_backend", lambda: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda: backend_config)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor: tensor.add_(1))
    with FakeCuda() as cuda:
        assert DistributedContext(rank=0, world_size=2).reduce_any(False)
    assert cuda.devices == expected_devices


def test_cpu_run_in_nccl_only_group_is_rejected(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    with pytest.raises(InputError, match="cuda:nccl cannot communicate tensors on cpu"):
        DistributedContext.join(torch.device("cpu"))


@pytest.mark.parametrize(("device", "is_asynchronous"), [("cuda:0", True), ("cpu", False)])
def test_only_pinned_copies_to_gpu_are_non_blocking(device, is_asynchronous):
    batch = next(fit_toy_model(rounds=0).iter_batches(TEST))
    with FakeCuda() as cuda:
        batch.to(torch.device(device))
    assert set(cuda.copies) == {(is_asynchronous, is_asynchronous)}


def test_tf32_is_disabled_in_training_and_restored():
    class PrecisionRecorder:
        def loss(self):
            precisions.add(torch.backends.cudnn.conv.fp32_precision)

    precisions = set()
    fit_toy_model(rounds=0, plugins=[PrecisionRecorder()])
    assert (precisions, torch.backends.cudnn.conv.fp32_precision) == ({"ieee"}, "tf32")


def test_fit_preserves_precision_set_per_operator():
    cudnn = torch.backends.cudnn
    cudnn.conv.fp32_precision = "ieee"
    try:
        fit_toy_model(rounds=0).predict_dataset(create_toy_data()[1])
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
    finally:
        cudnn.allow_tf32 = True


def test_tf32_stays_disabled_until_last_thread_exits():
    has_entered_context, should_exit_context = threading.Event(), threading.Event()

    def hold_tf32_context():
        with devices.disable_tf32():
            has_entered_context.set()
            should_exit_context.wait(10)

    thread = threading.Thread(target=hold_tf32_context)
    thread.start()
    has_entered_context.wait(10)
    with devices.disable_tf32():
        should_exit_context.set()
        thread.join()
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_resume_uses_preset_of_checkpoint(tmp_path):
    settings = {"width": 8, "heads": 2, "video_layers": 1, "text_layers": 1, "frames": 8}
    options = {"backbone": "cpl", "rounds": 0, "settings": settings}
    interrupter = EventRecorder(lambda step: step == 2 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit_toy_model(preset="charades", out=tmp_path, plugins=[interrupter], **options)
    with pytest.raises(InputError, match="preset was 'charades' and is now 'small'"):
        fit_toy_model(
            preset="small", out=tmp_path, resume=True, plugins=[EventRecorder()], **options
        )
    model = fit_toy_model(out=tmp_path, resume=True, plugins=[EventRecorder()], **options)
    assert has_equal_weights(model, fit_toy_model(preset="charades", **options))


class PresetDependentToy(Toy):
    """Uses the suggested preset, and does not list the preset in its arguments."""

    def schedule(self, suggested):
        return Schedule(mask={"small": 0.1, "charades": 0.2}[suggested])


def test_resume_infers_suggested_preset_of_release_0_1_0_gpu_checkpoint(tmp_path):
    rows = TRAIN.annotations.rows
    data = TRAIN.replace_rows(attrs.evolve(rows[index % 12], qid=index) for index in range(5004))
    options = {"backbone": PresetDependentToy, "batch_size": 5004, "rounds": 0, "out": tmp_path}
    assert fit_toy_model(data, **options).record["schedule"]["mask"] == 0.1
    state = read_checkpoint(tmp_path / "checkpoint.safetensors")
    state["record"]["schedule"]["mask"] = 0.2
    state["record"]["context"]["device"] = "cuda:0"
    state["record"]["context"].pop("suggested_preset", None)
    write_checkpoint(tmp_path / "checkpoint.safetensors", state)
    for _ in range(2):
        assert fit_toy_model(data, resume=True, **options).record["schedule"]["mask"] == 0.2
