"""A directory whose disk can be filled."""

import os
import resource
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


class Disk:
    """A small tmpfs if this user may mount one, and otherwise a plain directory."""

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="monteq-disk-"))
        command = ["mount", "-t", "tmpfs", "-o", "size=192m,mode=700", "tmpfs", self.directory]
        self.is_mounted = subprocess.run(command, capture_output=True).returncode == 0

    @contextmanager
    def fill(self, processes):
        """Fill the disk. Without a tmpfs, limit the file size of `processes` instead."""
        if self.is_mounted:
            with tempfile.TemporaryFile(dir=self.directory) as filler:
                os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(self.directory).free)
                yield
            return
        original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        size = max(file.stat().st_size for file in self.directory.iterdir())
        try:
            for process in processes:
                resource.prlimit(
                    process.popen.pid, resource.RLIMIT_FSIZE, (size, original_limits[1])
                )
            yield
        finally:
            for process in processes:
                resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, original_limits)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.is_mounted:
            subprocess.run(["umount", self.directory], check=True)
        shutil.rmtree(self.directory)
