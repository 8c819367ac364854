"""Run one of the project's tasks, setting up everything it needs in .tools/ first.

usage: python run.py TASK [ARGUMENTS]

  demo [URL]    train from a bucket, kill the training, resume it and compare the weights
  test          run the tests; arguments go to pytest
  slow          run more random cases, and the longer examples
  chaos         run random jobs with kills and faults against a model, and a soak; Linux only
  ray           install Ray in .nox/, and test the Ray Train example
  trainers      test with Lightning, transformers and accelerate
  jupyter       test in a real Jupyter kernel
  mds           test beside Mosaic Streaming; with the argument benchmark, compare their speed
  package       run the demo from the wheel and from a git URL
  beside        run the wheel beside older datasets, transformers, NumPy and torch
  layouts       compare dataset with the loaders of each layout's own makers
  pythons       run the tests, with Azure's and the trainers', on Python 3.12 and 3.13; needs npm
  lowest        run the same on the lowest declared versions of the dependencies; needs npm
  docs          build the docs site in site/
  minio         run the storage tests against MinIO; needs minio or micromamba
  azure         run the storage tests against Azurite; needs npm
  check         check style, types and layering
  types         check typed programs with mypy and pyright; needs npm
  freethreaded  run the core tests on Python without the GIL; needs micromamba
  compare       compare the speed with other loaders'; needs curl
  benchmark     run the benchmarks of benchmarks/README.md
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".tools"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STAMP = VENV / "installed"


def set_up():
    """Install the project with its `dev` extra, unless this pyproject.toml is installed already."""
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if PYTHON.exists() and STAMP.exists() and STAMP.read_text() == wanted:
        return
    print(f"Installing asyncdata, torch and the tools into {VENV}. This takes a few minutes.", flush=True)
    if not (PYTHON.exists() and STAMP.exists()):  # Absent, or left half made.
        subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
    pip = [PYTHON, "-m", "pip", "--disable-pip-version-check", "--quiet"]
    subprocess.run([*pip, "install", "--no-compile", "--editable", ".[dev]"], cwd=ROOT, check=True)
    STAMP.write_text(wanted)


def main(arguments):
    if sys.version_info < (3, 11):  # noqa: UP036 - This script runs before pip has checked the version.
        return f"asyncdata needs Python 3.11 or later, and this is {sys.version.split()[0]}."
    if not arguments or arguments[0].startswith("-"):
        print(__doc__)
        return 0 if arguments in (["-h"], ["--help"]) else 2
    try:
        set_up()
    except subprocess.CalledProcessError:
        return "The set-up failed, for the reason above. Run the same command to try again."
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiled nothing, so each import would.
    task, *rest = arguments
    nox = [str(PYTHON), "-m", "nox", "--noxfile", str(ROOT / "noxfile.py"), "--session", task, "--", *rest]
    if os.name == "nt":  # There, exec would return to the shell while the task still runs.
        return subprocess.call(nox)
    os.execv(PYTHON, nox)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
