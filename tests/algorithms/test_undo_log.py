import tracemalloc

import numpy as np
from numpy.testing import assert_equal

from monteq.algorithms.undo_log import Patch, UndoLog, grow_array


def test_first_saved_contents_of_a_row_are_restored_after_the_array_grows():
    arrays = {"a": np.arange(3.0)[:, None]}
    undo_log = UndoLog(lambda: arrays)
    undo_log.save_rows("a", rows=np.array([2, 0]))
    arrays["a"][2] = 7
    undo_log.add_original_rows("a", Patch(np.array([2, 1]), np.array([[7.0], [1.0]])))
    arrays["a"] = grow_array(arrays["a"], 3, 10)
    undo_log.save_rows("a", rows=np.array([9, 2, 1]))
    arrays["a"][[1, 9]] = 8
    assert_equal(undo_log.compute_patches(), {"a": ([1, 2, 9], [[8], [7], [8]])})
    assert_equal(undo_log.rollback(), {"a": ([2, 1, 9], [[7], [8], [8]])})
    assert arrays["a"][:, 0].tolist() == [0, 1, 2] + [0] * 7


def test_rollback_holds_a_large_change_in_memory_once():
    array = np.zeros((1_000_000, 8))
    odd_rows = np.arange(len(array))[:, None] % 2
    undo_log = UndoLog(lambda: {"a": array})
    tracemalloc.start()
    try:
        undo_log.save_rows("a")
        array += odd_rows
        patch = undo_log.rollback()["a"]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.4 * array.nbytes
    assert_equal(patch.ids, np.arange(1, len(array), 2))
    assert patch.rows.all()
    assert not array.any()
