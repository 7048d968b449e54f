import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.evals.judge_server import JudgeServer


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("VLM_SCORER_CONFIG", "MAX_LLM_JUDGE_SAMPLES"):
        monkeypatch.delenv(name, raising=False)
    started = JudgeServer()
    yield started
    started.close()


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium (apt-get install chromium)")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Offline. It must ask for nothing but its own file, and log no error."""
    opened, problems = browser.new_page(offline=True), []
    opened.set_default_timeout(60_000)
    opened.on("pageerror", lambda error: problems.append(error))
    opened.on("console", lambda message: message.type == "error" and problems.append(message.text))
    opened.on(
        "request",
        lambda request: (
            request.is_navigation_request() or request.url.startswith("data:") or problems.append(request.url)
        ),
    )
    yield opened
    opened.close()
    assert problems == []
