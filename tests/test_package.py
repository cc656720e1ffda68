import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mlplab.errors import RunError
from mlplab.inference import export

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        wheel.extractall(directory / "installed")
    return directory / "installed"


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory).as_posix() for path in paths if not path.name.startswith(".")}


def test_the_wheel_contains_all_the_source_and_the_configs(install_directory):
    assert list_files(ROOT / "src") <= list_files(install_directory)
    assert list_files(ROOT / "conf") == list_files(install_directory / "mlplab" / "conf")


def test_the_wheel_trains_an_ensemble_and_reports_from_any_directory(install_directory, cli):
    Path("table.csv").write_text("x,y\n" + "".join(f"{row * 37 % 101 / 7},{row % 2}\n" for row in range(100)))
    best = ["experiment=table_best", "data.path=table.csv", "data.target=y", "data.folds=2", "data.fold=0,1"]
    small = ["trainer.max_epochs=1", "figures=false", "hydra.launcher.workers=1", "hydra.sweep.dir=sweep"]
    environment = os.environ | {"PYTHONPATH": str(install_directory)}

    for command in (["train", *best, *small], ["report", "sweep", "--x", "recipe"]):
        result = cli(*command, env=environment)
        assert result.returncode == 0, result.stderr
    assert str(install_directory / "mlplab" / "conf") in Path("sweep/multirun.yaml").read_text()
    assert Path("sweep/ensemble/ensemble.ckpt").is_file()


def test_every_import_is_a_declared_dependency():
    extras = [lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev"]
    requirements = chain(PROJECT["dependencies"], *extras)
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}

    source = "\n".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    imported = set(re.findall(r"^ *(?:import|from(?= \S+ import )) (\w+)", source, re.M))
    providers = packages_distributions()
    for module in imported - sys.stdlib_module_names - {"mlplab"}:
        assert declared & set(map(canonicalize_name, providers.get(module, [module]))), module


def test_constraints_pin_every_requirement_to_an_allowed_version():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []

    versions = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    for requirement in map(Requirement, chain(PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())):
        if requirement.name != "mlplab":
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_export_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)

    with pytest.raises(RunError, match=r"pip install .*onnxscript$"):
        export.export_onnx(predictor=None, views=[], path=Path("model.onnx"))


def test_cuda_tests_are_collected_without_optional_packages():
    script = "import sys, pytest; sys.modules['optuna'] = sys.modules['nbformat'] = None; sys.exit(pytest.main())"
    arguments = ["-m", "cuda", "--collect-only", "-q", "-rs", "-p", "no:cacheprovider"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout
    assert "needs optuna" in result.stdout
    assert "needs nbformat" in result.stdout
    assert re.search(r"^tests/engine/\S+::", result.stdout, re.M)
