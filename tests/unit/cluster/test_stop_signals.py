import signal

import pytest

from mm_rl.cluster.stop_signals import StopSignals


def test_sigterm_interrupts_a_start_once_and_the_old_handler_returns():
    before = signal.getsignal(signal.SIGTERM)
    with StopSignals() as signals:
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert (signals.received, signal.getsignal(signal.SIGTERM)) == (signal.SIGTERM, before)


def test_only_a_second_ctrl_c_is_not_deferred():
    with StopSignals() as signals:
        signals.deferred = True
        assert not signals()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(number)
            assert signals()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
