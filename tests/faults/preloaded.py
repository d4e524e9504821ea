"""The imports and compilation that the fork server performs once, before any fork."""

import monteq.cli
import monteq.server  # noqa: F401
from monteq.worker.jit_warmup import warm_up_learning, warm_up_request_path

warm_up_learning()
warm_up_request_path()
