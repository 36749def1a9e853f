"""Compiles the package when hatchling builds a wheel."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # hatchling runs this file by its path, outside its package.
        sys.path.insert(0, self.root)
        from tools.files import write_folder
        from tools.manifest import PACKAGE, Manifest, ToolError
        from tools.wheel import wheel_files, wheel_tag

        if version == "editable":
            sys.exit("error: there is no editable install; `make build` is the quick rebuild")
        try:
            files = wheel_files(Manifest())
        except ToolError as error:
            sys.exit(f"error: {error}")
        self._staging = tempfile.TemporaryDirectory()
        write_folder(Path(self._staging.name, PACKAGE), files)
        build_data["force_include"][f"{self._staging.name}/{PACKAGE}"] = PACKAGE
        build_data.update(pure_python=False, tag=wheel_tag())

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()
