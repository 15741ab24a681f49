import contextlib
import gc

from selftrain.io.text_files import disable_gc


def test_disable_gc_reenables_collector_when_contexts_overlap(monkeypatch):
    """Simulates one thread leaving `disable_gc` right after another has called `gc.isenabled`."""
    first_context, isenabled = contextlib.ExitStack(), gc.isenabled

    def read_state_and_exit_first_context():
        was_enabled = isenabled()
        first_context.close()
        return was_enabled

    first_context.enter_context(disable_gc())
    monkeypatch.setattr(gc, "isenabled", read_state_and_exit_first_context)
    with disable_gc():
        pass
    is_enabled = isenabled()
    gc.enable()
    assert is_enabled
