"""Hook registration, validation and call order."""

import functools

import pytest
import torch

from selftrain import HookDispatcher, PluginError, Progress, Strength, hookimpl
from tests.toys import Toy, create_toy_data, fit_toy_model


def create_plugin(**methods):
    return type("Plugin", (), methods)()


@pytest.fixture(scope="module")
def model():
    return fit_toy_model(recipe="backbone")


@pytest.fixture(scope="module")
def batch(model):
    return next(model.iter_batches(create_toy_data()[0]))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"on_evnt": lambda self, event: None}, "Did you mean 'on_event'"),
        ({"losses": lambda self, proposals: None}, "Did you mean 'loss'"),
        ({"adviser": lambda self: None}, "Did you mean 'advisor'"),
        ({"begin_a_phase": staticmethod(lambda phase, batches: None)}, "mean 'begin_phase'"),
        (
            {"on_evnt": hookimpl(lambda self: None)},
            "unknown hook 'on_evnt'. Did you mean 'on_event",
        ),
        ({"listen": hookimpl(specname="on_events")(lambda self: None)}, "Did you mean 'on_event'"),
        ({"loss": lambda self, *, progress=None: {}}, "progress, because it is keyword-only"),
        ({"loss": lambda self, progres=None: {}}, "Did you mean 'progress'"),
        ({"loss": lambda self, outputs: {}}, "argument names"),
        ({"inputs": lambda self: None}, "inputs, which is called only on the backbone"),
    ],
)
def test_invalid_hook_raises(methods, message):
    with pytest.raises(PluginError, match=message):
        HookDispatcher(Toy(), [create_plugin(**methods)])


def test_misspelled_backbone_hook_raises():
    backbone = type("Typo", (Toy,), {"shedule": lambda self, suggested: None})()
    with pytest.raises(PluginError, match=r"Typo\.shedule .* Did you mean 'schedule'"):
        HookDispatcher(backbone)


def test_duplicate_plugin_raises():
    with pytest.raises(PluginError, match="passed twice"):
        HookDispatcher(Toy(), [create_plugin()] * 2)


@pytest.mark.parametrize(
    "methods",
    [
        {"on_events": lambda self, path: None},
        {"on_events": lambda self, event: None, "on_event": lambda self, event: None},
        {"_on_event": lambda self, event: None},
        {"report": lambda self: None},
        {"losses": lambda self: None},
        {"reconstruction": lambda self, batch: None},
        {"exports": functools.cached_property(lambda self: 1 / 0)},
        {"on_evnt": hookimpl(optionalhook=True)(lambda self, event: None)},
        {"loss": lambda self, batch, weight=1.0, *, verbose=False: {}},
    ],
)
def test_helper_methods_and_optional_hooks_are_accepted(methods):
    HookDispatcher(Toy(), [create_plugin(**methods)])


def test_specname_hook_and_wrapper_receive_argument_with_default(model, batch):
    class Plugin:
        @hookimpl(specname="loss")
        def add_penalty(self, progress=None):
            return {"penalty": torch.tensor(float(progress.epoch))}

        @hookimpl(specname="loss", wrapper=True)
        def double_terms(self):
            return [{name: 2 * term for name, term in terms.items()} for terms in (yield)]

    dispatcher = HookDispatcher(model.backbone, [Plugin()])
    assert dispatcher.loss(batch, dispatcher.proposals(batch), Progress(epoch=3))["penalty"] == 6


def test_tryfirst_overrides_the_order_of_plugins():
    first_plugin = create_plugin(advisor=hookimpl(tryfirst=True)(lambda self: "first"))
    second_plugin, third_plugin = (
        create_plugin(advisor=lambda self, name=name: name) for name in ("second", "third")
    )
    assert HookDispatcher(Toy(), [second_plugin, third_plugin]).hook.advisor() == "third"
    assert (
        HookDispatcher(Toy(), [first_plugin, second_plugin, third_plugin]).hook.advisor() == "first"
    )


def test_augment_chain_respects_order_options_and_wrappers(batch):
    calls = []

    def create_augment_plugin(name, **options):
        def augment(self, batch, strength=None):
            calls.append((name, strength.mask))
            return batch

        return create_plugin(augment=hookimpl(**options)(augment))

    class Wrapper:
        @hookimpl(specname="augment", wrapper=True)
        def drop_all_words(self):
            calls.append(("wrapper", None))
            view = yield
            return view.keeping_words(torch.zeros_like(view.word_mask))

    plugins = [
        create_augment_plugin("d", trylast=True),
        create_augment_plugin("b"),
        Wrapper(),
        create_augment_plugin("c"),
    ]
    dispatcher = HookDispatcher(Toy(), [*plugins, create_augment_plugin("a", tryfirst=True)])
    view = dispatcher.augment(batch, Strength(mask=0.5), torch.Generator())
    assert calls == [("wrapper", None), *((name, 0.5) for name in "abcd")]
    assert not view.word_mask.any()


def test_plugin_class_with_instance_methods_is_rejected():
    class Plugin:
        def loss(self, proposals):
            return {}

    with pytest.raises(PluginError, match="Plugin is a class"):
        HookDispatcher(Toy(), [Plugin])
    HookDispatcher(Toy(), [type(create_plugin(loss=staticmethod(lambda proposals: {})))])
