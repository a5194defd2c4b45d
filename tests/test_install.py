import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, read_statement


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_constraint_is_a_plain_version():
    # pip freeze writes the path of a package that was installed from a file.
    pins = re.findall(r"^[^#\n].*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert pins and [pin for pin in pins if not re.fullmatch(r"[\w.-]+==[\w.]+", pin)] == []


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_runs_the_demo_outside_the_checkout(tmp_path, source):
    project, target = tmp_path / "project", tmp_path / "installed"
    for name in ("medpriv", "configs"):
        shutil.copytree(ROOT / name, project / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=project)
        (requirement,) = project.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            run("git", *words, cwd=project)
        requirement = f"git+{project.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, requirement)
    short = "--data.phantoms.patients_per_site 1 --model.training.steps 2 --runtime.workers 1"
    short += " --codec.steps 2 --painting.pretraining_steps 2"
    short += " --dry-run" * (source == "git")  # The same files are installed either way.
    shown = run(
        *(target / "bin/medpriv", "train", "--config", "configs/demo.yaml", *short.split()),
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(target)},
    )
    assert str(target / "medpriv/configs/demo.yaml") in shown
    assert source == "git" or read_statement(tmp_path / "runs/demo")["private"]
