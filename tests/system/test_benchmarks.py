"""The benchmarks keep up with the package's names."""

import importlib
import pkgutil

import pytest

import benchmarks

# It needs torchvision.
NOT_IMPORTED = {"benchmarks.peers.handwritten"}
MODULES = {module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")}


@pytest.mark.parametrize("name", sorted(MODULES - NOT_IMPORTED))
def test_a_benchmark_imports(name):
    importlib.import_module(name)
