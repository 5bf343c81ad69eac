"""Builds the native extension with CMake. Everything else is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        options = [
            f"-DCMAKE_BUILD_TYPE={os.environ.get('CMAKE_BUILD_TYPE', 'Release')}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        # A cache from an earlier isolated build would point into an environment that is gone.
        subprocess.run(["cmake", "--fresh", "-S", Path(__file__).parent, "-B", self.build_temp, *options], check=True)
        subprocess.run(["cmake", "--build", self.build_temp, "--parallel", "2"], check=True)


setup(ext_modules=[Extension("openmmfalcon.energy._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
