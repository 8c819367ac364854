"""The project's tasks. Most share the environment that nox runs in: run.py's, or yours with `.[dev]`."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["check", "test"]

ROOT = Path(__file__).resolve().parent
PARALLEL = ["--numprocesses=3", "--dist=worksteal", "-m", "not slow"]
STORAGE_TESTS = ["tests/storage", "tests/pipelines/test_reading.py"]
AZURE_TESTS = [*STORAGE_TESTS, "tests/slow/test_azure_access.py"]
TRAINER_TESTS = [
    "tests/slow/test_trainers.py",
    "tests/slow/test_fine_tuning.py",
    "tests/slow/test_only_pytorch_lightning.py",
]
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
EXTRAS = PROJECT["optional-dependencies"]


@nox.session
def demo(session: nox.Session) -> None:
    """Train from a bucket, kill the training, resume it and compare the weights."""
    with session.chdir(session.invoked_from):  # A relative path to data means what the user typed.
        session.run(sys.executable, ROOT / "examples/demo.py", *session.posargs, log=False)


@nox.session
def test(session: nox.Session) -> None:
    """Run the tests. Arguments go to pytest."""
    session.run(sys.executable, "-m", "pytest", *PARALLEL, *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """Run the tests that CI has no time for: more random cases, and the longer examples."""
    session.run(sys.executable, "-m", "pytest", "--numprocesses=2", "-m", "slow", *session.posargs)


@nox.session
def chaos(session: nox.Session) -> None:
    """Run random jobs with faults against a model, and a soak. Arguments go to tests/chaos/chaos.py."""
    for arguments in [session.posargs] if session.posargs else [["cases"], ["rounds"], ["soak"]]:
        session.run(sys.executable, "tests/chaos/chaos.py", *arguments)


@nox.session(venv_backend="uv|venv", reuse_venv=True)
def ray(session: nox.Session) -> None:
    """Test the Ray Train example. Ray is large, so it gets an environment of its own."""
    session.install("--editable", ".[dev-ray]")
    session.run("python", "-m", "pytest", "tests/slow/test_ray_example.py", *session.posargs)


@nox.session(venv_backend="uv|venv", reuse_venv=True)
def jupyter(session: nox.Session) -> None:
    """Test in a real Jupyter kernel, which gets an environment of its own."""
    session.install("--editable", ".[dev-jupyter]")
    session.run("python", "-m", "pytest", "--noconftest", "tests/slow/test_jupyter.py", *session.posargs)


@nox.session(venv_backend="uv|venv", reuse_venv=True)
def trainers(session: nox.Session) -> None:
    """Test with Lightning, transformers and accelerate. transformers needs tokenizers below 1.0."""
    session.install("--editable", ".[dev-trainers]")
    tests = [*TRAINER_TESTS, "tests/operators/test_text.py"]
    session.run("python", "-m", "pytest", *tests, *session.posargs)


@nox.session(venv_backend="uv|venv", reuse_venv=True)
def mds(session: nox.Session) -> None:
    """Test MDS against Mosaic Streaming, which holds NumPy below 2.2. `benchmark` compares their speed."""
    session.install("--editable", ".[dev-mds]")
    session.install("--no-deps", "mosaicml-streaming==0.13.0")  # It asks for every cloud's SDK.
    if session.posargs[:1] == ["benchmark"]:
        session.run("python", "-m", "benchmarks", "mds", *session.posargs[1:])
    else:
        session.run(
            "python", "-m", "pytest", "--noconftest", "tests/slow/test_layouts_mds.py", *session.posargs
        )


@nox.session(venv_backend="uv|venv", python=["3.12", "3.13"])
def pythons(session: nox.Session) -> None:
    """Run the tests, with Azure's and the trainers', on later versions of Python."""
    session.install("--editable", ".[dev-trainers,azure]")
    _test_with_all_extras(session)


@nox.session
def freethreaded(session: nox.Session) -> None:
    """Run the core tests and the `threads` benchmark without the GIL, on conda-forge's Python."""
    prefix = ROOT / ".nox/freethreaded-python"
    python = prefix / "bin/python"
    if not python.exists():
        if not shutil.which("micromamba"):
            session.error("This needs micromamba on PATH.")
        packages = ["--override-channels", "--channel=conda-forge", "python-freethreading", "pip"]
        session.run("micromamba", "create", "--yes", "--prefix", prefix, *packages, external=True)
    # gcsfs, lz4, google-crc32c and the JPEG codecs have no such wheels, and torch's needs CUDA's libraries.
    dev = EXTRAS["dev"]
    tools = [
        each for each in dev if each.startswith(("anyio", "hypothesis", "moto", "pillow", "psutil", "pytest"))
    ]
    install = ["install", "--quiet", "--only-binary=:all:", "--editable", ".[hf,parquet,progress]"]
    session.run(python, "-m", "pip", *install, *tools, external=True)
    # PYTHON_GIL=0 would hide an import that switches the GIL on.
    env = {"PYTHON_GIL": None, "ASYNCDATA_TEST_STORES": "local s3-obstore s3-fsspec hf memory"}
    env["PYTHONPATH"] = str(ROOT / "tests")  # For the plugin.
    tests = ["-p", "without_gil", "tests/pipelines", "tests/operators", "tests/loader"]
    session.run(python, "-m", "pytest", *PARALLEL, *tests, *session.posargs, env=env, external=True)
    session.run(python, "-m", "benchmarks", "threads", env=env, external=True)


@nox.session(venv_backend="uv|venv")
def lowest(session: nox.Session) -> None:
    """Run the tests, with Azure's and the trainers', on the floors of the dependencies and extras."""
    extras = [each for name in EXTRAS if not name.startswith("dev") for each in EXTRAS[name]]
    floors = [each.replace(">=", "==", 1) for each in PROJECT["dependencies"] + extras]
    tools = [each for each in EXTRAS["dev"] if not each.startswith(("asyncdata[", "torch=="))]
    floors += [f"pytorch_{each}" for each in floors if each.startswith("lightning")]
    session.install("--editable", ".", *floors, *tools)
    _test_with_all_extras(session)


def _test_with_all_extras(session: nox.Session) -> None:
    """The suite, then the trainers' tests and Azure's. Each runs even if an earlier one has failed."""
    suites = {
        "the suite": (PARALLEL, {}),
        "the trainers": (["--numprocesses=2", *TRAINER_TESTS], {}),
        "Azure": (AZURE_TESTS, _azurite(session)),
    }
    failed = []
    for name, (arguments, env) in suites.items():
        try:
            # 5 means that the user's arguments select no test of this part.
            session.run("python", "-m", "pytest", *arguments, *session.posargs, env=env, success_codes=[0, 5])
        except nox.command.CommandFailed:
            failed.append(name)
    if failed:
        session.error(f"Tests failed for {' and '.join(failed)}.")


@nox.session(venv_backend="uv|venv")
def beside(session: nox.Session) -> None:
    """Run the wheel beside older packages that users have, and resolve it beside other `datasets`."""
    folder = Path(session.create_tmp()).resolve()
    session.install("build")
    session.run("python", "-m", "build", "--wheel", "--outdir", folder)
    extras = ",".join(name for name in EXTRAS if not name.startswith("dev"))
    wheel = f"{next(folder.glob('*.whl'))}[{extras}]"
    tools = [each for each in EXTRAS["dev"] if each.startswith(("moto", "pytest"))]
    # Later releases of pyarrow need NumPy 2, and do not declare it.
    older = ["datasets==3.6.*", "transformers==4.57.*", "torch==2.6.*", "numpy<2", "pyarrow<26"]
    session.install(wheel, *older, *tools)
    with session.chdir(folder):  # Outside the checkout, so that the wheel is what is imported.
        session.run("python", "-m", "pytest", ROOT / "tests/slow/test_beside_datasets.py", *session.posargs)
    for version in ("3.0.0", "4.0.0", "4.8.*", "5.1.*"):  # Each admits other versions of fsspec.
        session.install("--dry-run", wheel, f"datasets=={version}")


@nox.session(venv_backend="uv|venv")
def layouts(session: nox.Session) -> None:
    """Compare `dataset` with the loaders of each layout's own makers. Arguments go to pytest."""
    session.install("-e", ".[dev-layouts]")
    session.run(
        "python", "-m", "pytest", *sorted(ROOT.glob("tests/slow/test_layouts_*.py")), *session.posargs
    )


@nox.session(venv_backend="venv")
def package(session: nox.Session) -> None:
    """Run the demo outside the checkout, installed from the wheel and then from a git URL."""
    folder = Path(session.create_tmp()).resolve()
    session.install("build")
    session.run("python", "-m", "build", "--outdir", folder)  # It builds the wheel from the sdist.
    shutil.copytree(ROOT / "examples", folder / "examples", dirs_exist_ok=True)
    session.install(
        *(
            each
            for each in EXTRAS["dev"]
            if each.startswith(("torch==", "moto", "pillow", "simplejpeg", "cykooz", "scikit-learn"))
        )
    )
    for source in (str(next(folder.glob("*.whl"))), f"git+{ROOT.as_uri()}"):
        session.install(source)
        with session.chdir(folder):
            session.run("python", "examples/demo.py", "--first-act")
            session.run("asyncdata", "ls", "examples/demo.py")
        session.run("python", "-m", "pip", "uninstall", "--yes", "--quiet", "asyncdata")


@nox.session(venv_backend="uv|venv", reuse_venv=True)
def docs(session: nox.Session) -> None:
    """Build the docs site in site/. A warning fails it."""
    session.install("mkdocs~=1.6", "mkdocstrings-python~=2.0")
    session.run("mkdocs", "build", "--strict")


@nox.session
def minio(session: nox.Session) -> None:
    """Run the storage tests against MinIO: the one on PATH, or else conda-forge's, through micromamba."""
    prefix = ROOT / ".nox/minio-server"
    if not shutil.which("minio") and not (prefix / "bin/minio").exists():
        if not shutil.which("micromamba"):
            session.error("This needs either minio or micromamba on PATH.")
        channel = ["--override-channels", "--channel=conda-forge"]
        session.run(
            "micromamba", "create", "--yes", "--prefix", prefix, *channel, "minio-server", external=True
        )
    path = os.pathsep.join([os.environ["PATH"], str(prefix / "bin")])
    env = {"PATH": path, "ASYNCDATA_TEST_STORES": "minio-auto minio-obstore minio-fsspec"}
    tests = [*STORAGE_TESTS, "tests/slow/test_minio_access.py"]
    session.run(sys.executable, "-m", "pytest", *tests, *session.posargs, env=env)


@nox.session(venv_backend="uv|venv", reuse_venv=True)
def azure(session: nox.Session) -> None:
    """Run the storage tests against Azurite, from npm. Azure's packages get an environment of their own."""
    session.install("--editable", ".[dev-azure]")
    session.run("python", "-m", "pytest", *AZURE_TESTS, *session.posargs, env=_azurite(session))


def _azurite(session: nox.Session) -> dict[str, str]:
    """Install Azurite, and give the variables with which the tests use it as their store."""
    prefix = ROOT / ".nox/azure-server"
    programs = prefix / "node_modules/.bin"
    if not (programs / "azurite-blob").exists():
        _npm_install(session, prefix, "azurite@^3.35")
    return {"PATH": os.pathsep.join([str(programs), os.environ["PATH"]]), "ASYNCDATA_TEST_STORES": "azure"}


@nox.session
def check(session: nox.Session) -> None:
    """Check style, types and layering."""
    session.run(sys.executable, "-m", "ruff", "check")
    session.run(sys.executable, "-m", "ruff", "format", "--check")
    session.run(sys.executable, "-m", "mypy", "--strict", "asyncdata")
    session.run(Path(sysconfig.get_path("scripts"), "lint-imports"))


@nox.session
def types(session: nox.Session) -> None:
    """Check that users' programs, those of tests/typed, pass mypy and npm's pyright."""
    prefix = ROOT / ".nox/pyright"
    pyright = prefix / "node_modules/.bin/pyright"
    if not pyright.exists():
        _npm_install(session, prefix, "pyright@1.1.414")
    session.run(sys.executable, "-m", "mypy", "--strict", "tests/typed")
    session.run(pyright, "--pythonpath", sys.executable, "--project", "tests/typed", external=True)


def _npm_install(session: nox.Session, prefix: Path, package: str) -> None:
    quiet = ["--no-audit", "--no-fund", "--ignore-scripts"]
    session.run("npm", "install", "--prefix", prefix, *quiet, package, external=True)


@nox.session(venv_backend="uv|venv", reuse_venv=True)
def compare(session: nox.Session) -> None:
    """Compare the speed with other loaders'. Arguments go to `python -m benchmarks.compare`."""
    session.install("--editable", ".[dev-compare]")
    session.run("python", "-m", "benchmarks.compare", *session.posargs)


@nox.session
def benchmark(session: nox.Session) -> None:
    """Run the benchmarks of benchmarks/README.md. Arguments go to `python -m benchmarks`."""
    session.run(sys.executable, "-m", "benchmarks", *session.posargs)
