"""`python -m nox` runs the tests and the linters. `python -m nox --list` shows the rest."""

import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint"]
nox.options.default_venv_backend = "uv|virtualenv"  # uv installs far faster, if it is there.
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = False
nox.options.download_python = "never"

ROOT = Path(__file__).resolve().parent
PYTHONS = ["3.11", "3.12", "3.13"]
LAST_SDKS_ON_HTTPX = ["openai==2.54.0", "anthropic==0.125.0"]
TEST_TOOLS = ["pytest", "pytest-timeout", "hypothesis"]
FRAMEWORKS = [
    "dspy[litellm]",
    "langchain-google-genai",
    "llama-index-embeddings-openai",
    "llama-index-llms-openai",
]
CORE_TESTS = [
    "tests/calls/test_cancellation.py::test_closing_the_policy_ends_a_stalled_stream",
    "tests/calls/test_chains.py",
    "tests/calls/test_retries.py",
    "tests/policy/test_circuit.py",
    "tests/policy/test_keys.py",
    "tests/transport/plain",
    "tests/transport/streams/test_streams.py::test_a_failure_before_output_is_invisible",
    "tests/transport/streams/test_streams.py::test_resume_continues_with_no_repeat",
    "tests/transport/streams/test_streams.py::test_the_first_output_timeout_ignores_pings",
    "tests/transport/test_compat.py",
]
# Pinned, because a new release of either can fail code that has not changed.
RUFF, MYPY = "ruff~=0.17.8", "mypy~=2.5.0"


def install_checkout(session, extras, *others):
    # Compiling every module of every SDK would take longer than the download.
    session.install("--no-compile", "-e", f".[{extras}]" if extras else ".", *others)
    # Images often turn bytecode off, and each process that a test starts would compile them anew.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""


@nox.session
def tests(session):
    """Run the tests. Arguments after -- go to pytest."""
    install_checkout(session, "test", MYPY)  # a test checks the types that users see
    session.run("pytest", "-n", "auto", "--maxprocesses", "8", *session.posargs)


@nox.session
def lint(session):
    """Check the style, the format and the types."""
    imported = "aiohttp", "google-genai", "httpx2", "requests", "types-PyYAML"  # Not every SDK.
    install_checkout(session, "yaml,redis,otel", *imported, RUFF, MYPY)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", "--strict", "resilience")


@nox.session
def oldest_sdks(session):
    """Test the last OpenAI and Anthropic SDKs that were built on httpx, without httpx2."""
    install_checkout(session, "", *TEST_TOOLS, *LAST_SDKS_ON_HTTPX)
    absent = "import importlib.util as u; assert not u.find_spec('httpx2'), 'httpx2 is installed'"
    session.run("python", "-c", absent)
    session.run("pytest", "tests/clients/test_openai_anthropic.py", *session.posargs)


@nox.session
def lowest(session):
    """Test the core with each required dependency at the lowest version that is declared."""
    required = nox.project.load_toml(ROOT / "pyproject.toml")["project"]["dependencies"]
    pins = [requirement.replace(">=", "==") for requirement in required]
    others = "freezegun", "httpx2", "respx", "trio"
    install_checkout(session, "", *pins, *LAST_SDKS_ON_HTTPX, *others, *TEST_TOOLS)
    # httpx2 needs a later anyio than we do, so the tests that send with it are left out.
    on_httpx = "not httpx2 and not both_libraries"
    # These SDKs wrap a key function's error as their own, which later ones do not.
    wrapped = "--deselect=tests/policy/test_keys.py::test_a_broken_callable_sends_nothing"
    session.run("pytest", *CORE_TESTS, "-k", on_httpx, wrapped, *session.posargs)


@nox.session
def frameworks(session):
    """Test `install` under DSPy, LlamaIndex and LangChain's Gemini models."""
    install_checkout(session, "", *FRAMEWORKS, "anthropic", *TEST_TOOLS)
    # A file that is named is always collected, so a missing framework is an error here.
    session.run("pytest", "tests/frameworks/test_frameworks.py", *session.posargs)


# This session checks what pip does for a user.
@nox.session(python=PYTHONS, reuse_venv=False, venv_backend="virtualenv")
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def install(session, source):
    """Install with no extras, from a wheel or from the last commit, and run the demo."""
    with tempfile.TemporaryDirectory() as elsewhere, session.chdir(elsewhere):
        if source == "wheel":
            session.run("python", "-m", "pip", "wheel", "--no-deps", str(ROOT), silent=True)
            (package,) = map(str, Path(elsewhere).glob("*.whl"))
        else:
            package = f"git+{ROOT.as_uri()}"
        session.install("--no-compile", package)
        session.run("resilience", "demo", silent=True)


@nox.session
def benchmarks(session):
    """Measure against the bare SDKs and the peers. Arguments after -- go to the benchmarks."""
    session.install("-e", ".[test]", "litellm", "httpx-retries", "matplotlib")
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}  # or LiteLLM fetches its prices on import
    session.run("python", "-m", "benchmarks", *session.posargs, env=offline)
