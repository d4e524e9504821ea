"""Print the steps per second that Reverb queues from several writers to one reader.

Runs in Reverb's own virtual environment. An item is a whole batch, which is Reverb's best case.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import reverb

columns = dict(np.load(sys.argv[1]))
writer_count, seconds, repeat_count = int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4])
steps_per_item = len(columns["reward"])
server = reverb.Server([reverb.Table.queue("batches", max_size=500)])
address = f"localhost:{server.port}"


def write_items(item_count: int) -> None:
    with reverb.Client(address).trajectory_writer(num_keep_alive_refs=1) as writer:
        for _ in range(item_count):
            writer.append(columns)
            writer.create_item(
                "batches", 1.0, {name: writer.history[name][-1:] for name in columns}
            )
            writer.flush(block_until_num_items=4)


def measure_throughput(item_count: int) -> float:
    start_time = time.perf_counter()
    with ThreadPoolExecutor(writer_count) as pool:
        futures = [pool.submit(write_items, item_count) for _ in range(writer_count)]
        samples = reverb.Client(address).sample(
            "batches", item_count * writer_count, emit_timesteps=False
        )
        received_steps = sum(sample.data[0].size for sample in samples)
        for future in futures:
            future.result()
    assert received_steps == item_count * writer_count * steps_per_item
    return received_steps / (time.perf_counter() - start_time)


items_per_writer = max(1, round(measure_throughput(20) * seconds / steps_per_item / writer_count))
print(statistics.median(measure_throughput(items_per_writer) for _ in range(repeat_count)))
server.stop()
