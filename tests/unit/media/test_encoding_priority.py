"""Opening an encoder leaves the priorities of threads as they were."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.encoded import setup
from videoinfer.media.encode.backends import svt_restrained
from videoinfer.media.encode.encoder import Encoder
from videoinfer.media.samples import write_sample

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's priorities")


def policies():
    return {os.sched_getscheduler(thread.id) for thread in psutil.Process().threads()}


def test_av1_takes_no_real_time_priority(tmp_path):
    if os.geteuid():
        pytest.skip("SVT-AV1 asks for it only under root")
    with ThreadPoolExecutor(1) as pool:
        encoder = pool.submit(Encoder, setup(codec="av1"), live=False).result()
        assert os.SCHED_FIFO not in policies()
        del encoder
        pool.submit(write_sample, "av1", tmp_path / "a.mkv").result()
        assert pool.submit(os.sched_getscheduler, 0).result() == os.SCHED_OTHER


def test_only_the_caller_and_new_threads_are_put_back_even_after_an_error():
    def set_batch():
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def policy(pool):
        return pool.submit(os.sched_getscheduler, 0).result()

    with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as new:
        earlier.submit(set_batch).result()
        with pytest.raises(ValueError, match="refused"), svt_restrained():
            set_batch()
            assert policy(new) == os.SCHED_BATCH
            raise ValueError("refused")
        assert os.sched_getscheduler(0) == policy(new) == os.SCHED_OTHER
        assert policy(earlier) == os.SCHED_BATCH
