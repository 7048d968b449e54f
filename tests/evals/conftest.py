import pytest

from tests.evals.judge_server import JudgeServer


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("VLM_SCORER_CONFIG", "MAX_LLM_JUDGE_SAMPLES"):
        monkeypatch.delenv(name, raising=False)
    started = JudgeServer()
    yield started
    started.close()
