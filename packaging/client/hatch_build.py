"""Adds the client's modules from service/monteq to the wheel and the sdist.

A static `force-include` table cannot do this: the modules are outside the project directory in
the repository, but inside it in an sdist.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ClientSourcesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        project_directory = Path(self.root)
        is_sdist = (project_directory / "PKG-INFO").exists()
        source_directory = project_directory if is_sdist else project_directory / "../../service"
        for pattern in self.config["include"]:
            paths = sorted(source_directory.glob(pattern))
            if not paths:
                raise FileNotFoundError(
                    f"no file in {source_directory.resolve()} matches {pattern}: "
                    "build monteq-client from a complete clone or from its sdist"
                )
            for path in paths:
                relative_path = path.relative_to(source_directory).as_posix()
                if relative_path not in self.config["exclude"]:
                    build_data["force_include"][str(path.resolve())] = relative_path
