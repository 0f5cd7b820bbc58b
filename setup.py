"""Ships the top-level cc/ inside the wheel as ovl_tf/cc. The rest is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithCc(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # an editable install reads the checkout's cc/
            return
        destination = Path(self.build_lib, "ovl_tf", "cc")
        shutil.rmtree(destination, ignore_errors=True)
        shutil.copytree("cc", destination)


setup(cmdclass={"build_py": BuildWithCc})
