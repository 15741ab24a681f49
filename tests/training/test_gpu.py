"""Training on a GPU: pytest tests/training/test_gpu.py

The first test needs no GPU. It uses the meta device, whose tensors cannot be copied to the host, so
a step that passes there never synchronizes.
"""

import contextlib
import copy
import functools
import signal
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from selftrain import Grounder, HookDispatcher, InputError, compare
from selftrain.data.synthetic import create_demo_data
from selftrain.training import cuda_graphs
from selftrain.training.distributed import DistributedContext
from selftrain.training.logging import MetricAccumulator
from selftrain.training.loop import TrainingLoop
from selftrain.training.train_state import TrainState
from selftrain.utils.devices import disable_tf32, has_bfloat16
from selftrain.utils.registry import list_extension_names
from selftrain_backbones.cpl import CPL
from tests.toys import BatchRecorder, EventRecorder, Toy, create_toy_data, fit_toy_model

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
parametrize_backbones = pytest.mark.parametrize("backbone", list_extension_names("backbone"))

TRAIN, TEST = create_toy_data()


class SingleDeviceMode(TorchDispatchMode):
    """Rejects mixed devices, as a GPU does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.ndim}) <= 1, func
        return func(*args, **kwargs or {})


@parametrize_backbones
@pytest.mark.parametrize("recipe", ["paper", "guided"])
def test_step_uses_one_device_and_copies_nothing_to_host(monkeypatch, backbone, recipe):
    def compute_gradients(state, loss_fn, distributed):
        for update in state.model.phases()[state.phase_index].updates:
            sum(loss_fn(update).values()).backward()
        return {}

    def train_batch_on_cpu_and_meta(loop, batch, epoch):
        loss_terms = original_train_batch(loop, batch, epoch)
        if loop.step == 0:
            meta_loop = copy.copy(loop)
            meta_loop.train_states = {
                name: state.clone() for name, state in loop.train_states.items()
            }
            meta_loop.targets, meta_loop.metrics = (
                loop.targets and loop.targets.to("meta"),
                MetricAccumulator(),
            )
            for state in meta_loop.train_states.values():
                state.backbone.to("meta")
            with monkeypatch.context() as patch, SingleDeviceMode():
                patch.setattr(TrainState, "apply_updates", compute_gradients)
                # Autocast does not support the meta device.
                patch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
                patch.setattr(torch, "is_autocast_enabled", lambda *_: False)
                original_train_batch(meta_loop, batch.to(torch.device("meta")), epoch)
            stages.add(epoch.stage)
        return loss_terms

    original_train_batch, stages = TrainingLoop.train_batch, set()
    monkeypatch.setattr(TrainingLoop, "train_batch", train_batch_on_cpu_and_meta)
    fit_toy_model(backbone=backbone, recipe=recipe, batch_size=12)
    assert {"backbone", "student"} <= stages


@requires_gpu
@parametrize_backbones
@pytest.mark.parametrize("recipe", ["paper", "guided"])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_gpu_model_predicts_same_scores_on_cpu(tmp_path, backbone, recipe, bfloat16):
    options = {"backbone": backbone, "recipe": recipe, "settings": {"bfloat16": bfloat16}}
    model = fit_toy_model(TRAIN, TEST, device=None, out=tmp_path, **options)
    assert model.device.type == Grounder.load(tmp_path).device.type == "cuda"
    best_scores = [
        [prediction.moments[0].score for prediction in evaluated_model.predict_dataset(TEST)]
        for evaluated_model in (model, Grounder.load(tmp_path, device="cpu"))
    ]
    np.testing.assert_allclose(*best_scores, rtol=1e-2, atol=1e-2)


@requires_gpu
@parametrize_backbones
def test_step_on_cached_sentences_does_not_synchronize(monkeypatch, backbone):
    def train_without_sync(loop, batch, epoch):
        torch.cuda.set_sync_debug_mode("error" if epoch.round == 2 else "default")
        try:
            return original_train_batch(loop, batch, epoch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    original_train_batch, recorder = TrainingLoop.train_batch, EventRecorder()
    monkeypatch.setattr(TrainingLoop, "train_batch", train_without_sync)
    fit_toy_model(backbone=backbone, rounds=2, device="cuda", plugins=[recorder])
    assert recorder.get_events("epoch")[-1]["round"] == 2


def train_and_count_replays(monkeypatch, backbone, **options):
    """Return the losses of every step and the number of graph replays."""
    original_replay, replays, recorder = torch.cuda.CUDAGraph.replay, [], EventRecorder()
    data = create_demo_data(train_videos=13, test_videos=1)[0]
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(original_replay(g)))
        fit_toy_model(data, backbone=backbone, device="cuda", plugins=[recorder], **options)
    return [dict(event["losses"]) for event in recorder.get_events("step")], len(replays)


@requires_gpu
@pytest.mark.parametrize("backbone", ["cpl", "cnm", "sqrt"])
@pytest.mark.parametrize("preset", ["small", "charades"])
def test_cuda_graphs_give_same_losses_as_eager_steps(monkeypatch, backbone, preset):
    # With warmup, a wrong gradient would change the following losses too little.
    settings = {"learning_rate": 3e-4, "bfloat16": False}
    settings |= {} if backbone == "sqrt" else {"warmup": 0}
    options = {"preset": preset, "recipe": "control", "epochs": 2, "settings": settings}
    actual_losses, replay_count = train_and_count_replays(monkeypatch, backbone, **options)
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPH_COUNT", 0)
    expected_losses, eager_replay_count = train_and_count_replays(monkeypatch, backbone, **options)
    assert eager_replay_count == 0
    assert replay_count > len(actual_losses) / 3  # rounds and first steps are eager
    for actual, expected in zip(actual_losses, expected_losses, strict=True):
        assert actual == pytest.approx(expected, rel=5e-3, abs=1e-3)


def test_cuda_graphs_require_declaration_by_every_loss_implementer():
    class Subclass(CPL):
        pass

    assert HookDispatcher(CPL(), [EventRecorder()]).supports_cuda_graphs
    assert not HookDispatcher(CPL(), [BatchRecorder()]).supports_cuda_graphs
    assert not HookDispatcher(Subclass()).supports_cuda_graphs
    assert not HookDispatcher(Toy()).supports_cuda_graphs


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda layer, hook: layer.register_forward_hook(hook),
        lambda layer, hook: layer.register_full_backward_hook(hook),
        lambda layer, hook: layer.weight.register_hook(hook),
        lambda layer, hook: layer.weight.register_post_accumulate_grad_hook(hook),
    ],
)
def test_torch_hook_of_submodule_or_parameter_is_detected(register_hook):
    module = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
    assert not cuda_graphs.has_torch_hooks(module)
    register_hook(module[0], lambda *_: None)
    assert cuda_graphs.has_torch_hooks(module)


@requires_gpu
def test_cuda_graphs_are_not_used_with_subclass_or_module_hook(monkeypatch):
    class Subclass(CPL):
        pass

    class HookedCPL(CPL):
        supports_cuda_graphs = True

        def build(self, spec):
            super().build(spec)
            self.network.frame_layer.register_forward_hook(lambda *_: None)

    for backbone in (Subclass, HookedCPL):
        assert train_and_count_replays(monkeypatch, backbone(), rounds=0)[1] == 0


@requires_gpu
@pytest.mark.parametrize("resume_device", ["cuda", "cpu"])
@pytest.mark.parametrize("backbone", [Toy, "cpl"])
def test_gpu_checkpoint_resumes_on_gpu_and_cpu(tmp_path, resume_device, backbone):
    train_model = functools.partial(fit_toy_model, TRAIN, TEST, backbone=backbone)
    interrupter = EventRecorder(lambda step: step == 5 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train_model(device="cuda", out=tmp_path, plugins=[interrupter])
    resumed_recorder = EventRecorder()
    model = train_model(device=resume_device, out=tmp_path, plugins=[resumed_recorder], resume=True)
    assert (model.device.type, len(resumed_recorder.get_events("step"))) == (resume_device, 4)
    if resume_device == "cuda":
        expected = train_model(device="cuda").backbone.state_dict()
        torch.testing.assert_close(model.backbone.state_dict(), expected, rtol=1e-3, atol=1e-4)


@requires_gpu
def test_compare_with_two_jobs_completes_on_gpu(tmp_path):
    comparison = compare(
        TRAIN, TEST, tmp_path, recipes="backbone", seeds=2, epochs=1, jobs=2, quiet=True
    )
    assert comparison.failures == []
    for run_result in comparison.results[0].runs:
        assert run_result.device == "cuda:0"
        assert run_result.costs["memory_mb"] > 0


@requires_gpu
def test_default_preset_is_small_on_gpu_and_run_resumes_on_cpu(tmp_path):
    rows = TRAIN.annotations.rows
    data = TRAIN.replace_rows(attrs.evolve(rows[index % 12], qid=index) for index in range(5004))
    options = {"backbone": "cpl", "batch_size": 512, "rounds": 0, "out": tmp_path, "resume": True}
    for device in ("cuda", "cpu"):
        model = fit_toy_model(data, device=device, **options)
        assert model.record["backbone"]["arguments"]["preset"] == "small"


@requires_gpu
def test_collectives_run_in_process_group_without_backend_argument(tmp_path):
    torch.cuda.set_device(0)
    dist.init_process_group(init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        # With world_size=2 the collectives run. Their sum is over the one real rank.
        distributed = DistributedContext(rank=0, world_size=2)
        assert distributed.reduce_flags([True, False]) == [True, False]
        used_parameter, unused_parameter = (
            torch.nn.Parameter(torch.zeros(2, device="cuda")) for _ in range(2)
        )
        used_parameter.grad = torch.tensor([2.0, 4.0], device="cuda")
        distributed.average_gradients([used_parameter, unused_parameter])
        assert (used_parameter.grad.tolist(), unused_parameter.grad) == ([1.0, 2.0], None)
        assert distributed.broadcast_object("value") == "value"
    finally:
        dist.destroy_process_group()


@requires_gpu
def test_convolution_has_float32_precision_when_tf32_is_disabled():
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(8, 256, 32, 32, generator=generator).cuda()
    kernels = torch.randn(256, 256, 1, 1, generator=generator).cuda() / 16
    with disable_tf32():
        actual = torch.conv2d(images, kernels)
    # TF32 has a 10-bit mantissa, so its errors here are about 1e-3.
    assert (actual - torch.conv2d(images.double(), kernels.double())).abs().max() < 1e-4


@requires_gpu
def test_wstan_predicts_same_scores_on_gpu_and_cpu(tmp_path):
    fit_toy_model(backbone="wstan", rounds=0, settings={"width": 256}, out=tmp_path)
    gpu_scores, cpu_scores = (
        [prediction.moments[0].score for prediction in model.predict_dataset(TEST)]
        for model in (Grounder.load(tmp_path, device=device) for device in ("cuda", "cpu"))
    )
    np.testing.assert_allclose(gpu_scores, cpu_scores, rtol=2e-5, atol=2e-6)


@requires_gpu
def test_batch_copies_to_gpu_are_asynchronous_and_copies_to_host_are_complete():
    batch = next(fit_toy_model(rounds=0).iter_batches(TEST))
    batch = attrs.evolve(batch, extras={"large": torch.randn(6, 2**22)})
    # Allocating pinned memory may synchronize. Behind a busy stream, the first copy reuses no
    # block, so it caches as many as the second needs.
    torch.cuda._sleep(10**9)
    batch.to(torch.device("cuda"))
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    gpu_batch = batch.to(torch.device("cuda"))
    assert not torch.cuda.current_stream().query()
    assert gpu_batch.to(torch.device("cpu")).extras["large"].equal(batch.extras["large"])


@requires_gpu
def test_each_gpu_is_validated_and_queried_by_its_own_index():
    device_count = torch.cuda.device_count()
    for index in range(device_count):
        expected = torch.cuda.get_device_capability(index) >= (8, 0)
        assert has_bfloat16(torch.device("cuda", index)) == expected
    with pytest.raises(InputError, match=f"cuda:{device_count}.*cannot be used"):
        fit_toy_model(device=f"cuda:{device_count}")


@requires_gpu
def test_concurrent_fits_on_gpu_match_serial_fit():
    def train_model(_):
        return fit_toy_model(device="cuda").backbone.state_dict()

    expected = train_model(None)
    with ThreadPoolExecutor(2) as executor:
        for actual in executor.map(train_model, range(2)):
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
