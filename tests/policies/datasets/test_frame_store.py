import multiprocessing
import pickle
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from policies.datasets import open_dataset
from policies.datasets.frame_store import FrameStore, build_frame_store
from tests.support.recordings import RELEASED_DATASET


@pytest.mark.parametrize("is_evicted", [False, True])
def test_spawned_worker_reads_the_same_frames_from_a_small_pickle(tmp_path, is_evicted):
    if is_evicted and sys.platform != "linux":
        pytest.skip("reopening a deleted file needs /proc")
    build_frame_store(open_dataset(RELEASED_DATASET), tmp_path, 32, 1, lambda count: None)
    store = FrameStore(tmp_path)
    rows = store.read_rows(np.arange(len(store)))
    if is_evicted:
        shutil.rmtree(tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker_images = pool.submit(store.read_images, rows).result()
    assert np.array_equal(worker_images, store.read_images(rows))
    assert len(pickle.dumps(store)) < 2000 < worker_images.nbytes
