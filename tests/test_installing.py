"""The package installs into an empty environment, and works there with no checkout in reach."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT

pytestmark = pytest.mark.long  # pip fetches the build back end and the dependencies


def run(*command, cwd, **more):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | more
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that changes that are not yet committed are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Test", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_has_every_file_of_the_package_and_no_other(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == set(run("git", "ls-files", "tcompile", cwd=repository).stdout.split())


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_where_only_this_is_installed(repository, wheel, source, tmp_path):
    programs = tmp_path / "environment" / "bin"
    run(sys.executable, "-m", "venv", programs.parent, cwd=tmp_path)
    wanted = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(programs / "pip", "install", "--no-compile", wanted, cwd=tmp_path)
    try:
        cache = str(tmp_path / "cache")
        demo = run(programs / "tcompile", "demo", cwd=tmp_path, TCOMPILE_CACHE_DIR=cache)
        assert "compiled" in demo.stdout and "Warning" not in demo.stderr, demo.stdout + demo.stderr
        where = run(
            programs / "python", "-c", "import tcompile; print(tcompile.__file__)", cwd=tmp_path
        )
        assert where.stdout.startswith(str(programs.parent))
    finally:
        shutil.rmtree(programs.parent)  # Triton is large, and pytest keeps old folders
