"""The judge's summary: what is asked, what is kept, and the page in a real browser."""

import json
import threading

import pytest

from avlm.errors import RefusedError, RunError, StoppedError
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.summary import summarize_folder
from tests.evals.folders import at_step, open_record, start, write_run, write_sweep
from tests.evals.judge_server import Call
from tests.evals.test_judge import KEY, answers, judge
from tests.evals.test_stages import write_earlier_verdicts
from tests.launch.site import finish

PAGE = "llm_judge/llm_judge_summary.html"


def summarize(folder, server, **settings):
    settings = {"base_url": server.url, "model": "umpire", "retry_delay": 0, "api_rate_limit": 0, **settings}
    summarize_folder(folder, JudgeConfig(**settings), KEY)
    return (folder / PAGE).read_text()


def finding(*rows, text="Wrong player", kind="failure"):
    return {"kind": kind, "title": text, "explanation": text, "rows": rows}


def summary_calls(server):
    return [call for call in server.calls if call.kind == "summary"]


def test_hostile_text_runs_nothing_and_each_citation_leads_to_its_row(tmp_path, server, page):
    elsewhere = f"{server.url}/fetched"
    hostile = f"""'"></title></style></dd><script>document.title='run'</script><img src={elsewhere}> {{{{ 1 + 1 }}}}"""
    hostile += f'<meta http-equiv="refresh" content="0;{elsewhere}"><a href="javascript:1">{"w" * 200}</a>'
    rows = [open_record(0, f"{hostile} 2", hostile, id=hostile, **{"class": hostile}), open_record(1, "9", id=None)]
    judge(write_run(tmp_path, [*rows, open_record(2, "3", id="twin"), open_record(3, "4", id="twin")]), server)
    found = finding("R1", 4, "r4", "R5", hostile, text=hostile), finding("R2", "R3", kind="doubt", text="Mean 99")
    server.behave = lambda call: call.find(*found)
    summarize(tmp_path, server)

    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((tmp_path / PAGE).as_uri())
    assert page.locator("script, img, [http-equiv=refresh], a:not([href^='#R'])").count() == 0
    assert page.locator(".failure h3").text_content() == page.locator("#R1 dd").nth(1).text_content() == hostile
    assert page.locator(".note").all_text_contents() == ["dropped 2 citations of rows that the model wasn't shown"]
    assert page.locator("#scores tr").nth(1).inner_text().split() == ["All", "4", "0", "4.50", "4.50"]
    assert page.locator(".doubt a").all_text_contents() == ["R2 · row 1", "R3 · twin"]
    page.locator(".failure a").last.click()
    assert page.locator(":target dd").all_text_contents() == ["What happens in rally 3?", "A lob.", "4", "4", "On 4"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_pages_policy_would_stop_markup_that_got_through(tmp_path, server, browser):
    judge(answers(tmp_path, "2"), server)
    markup = f"<script>document.title='run'</script><img src={server.url}/fetched>"
    (tmp_path / PAGE).write_text(summarize(tmp_path, server).replace("Low scores", markup))
    with browser.new_page(offline=True) as opened, opened.expect_event("requestfailed") as failed:
        opened.goto((tmp_path / PAGE).as_uri())
        assert opened.title() != "run"
        assert failed.value.failure == "csp"


def test_chunks_keep_to_their_size_and_are_merged_in_rounds(tmp_path, server):
    texts = [f"{'long ' * 60}{number} 2" for number in range(12)]
    judge(answers(tmp_path, *texts, '"\n' * 5000 + "1"), server)
    together = threading.Barrier(2, timeout=60)

    def behave(call):
        if call.number <= 13 + 2:  # the verdicts, and the first two chunks
            together.wait()
        rows = [row["row"] for row in call.case.get("rows", [])]
        rows += [row for report in call.case.get("reports", []) for row in report[0]["rows"]]
        call.find(finding(*rows, text="wordy \ud800" * 300))

    server.behave = behave
    settings = {"summary_chunk_max_chars": 1000, "summary_max_workers": 2, "max_workers": 1}
    html, calls = summarize(tmp_path, server, **settings), summary_calls(server)
    assert max(len(call.body["messages"][1]["content"]) for call in calls) <= 1000
    sent = [row["row"] for call in calls for row in call.case.get("rows", [])]
    assert sorted(sent) == sorted(f"R{number}" for number in range(1, 14))
    assert sum("reports" in call.case for call in calls) > 2
    assert [row for row in sent if f'id="{row}"' not in html] == []
    assert (summarize(tmp_path, server, **settings), server.count("summary")) == (html, len(calls))


def test_a_request_has_the_judges_settings_and_room_for_a_report(tmp_path, server):
    judge(answers(tmp_path, "2"), server)
    summarize(tmp_path, server, temperature=None, max_completion_tokens=50, structured_output=True)
    summarize(tmp_path, server, max_tokens=5000)
    first, second = (call.body for call in summary_calls(server))
    assert first.keys() == {"model", "messages", "max_completion_tokens", "response_format"}
    assert (first["max_completion_tokens"], second["max_tokens"], second["temperature"]) == (4000, 5000, 0)


@pytest.mark.parametrize(
    ("behave", "message"),
    [
        (lambda call: call.find(finding("R1"), finish_reason="length"), "raise max_tokens above 4000"),
        (lambda call: call.say(""), "is empty"),
        (lambda call: call.say("<html>Fine</html>"), "not one JSON object"),
        (lambda call: call.say(json.dumps({"findings": ["Fine"]})), "no list of findings"),
        (lambda call: call.refuse(400, f"Bad {KEY}"), r"Bad \$CLIENT_API_KEY"),
        (Call.trickle, r"no reply within summary_request_timeout_seconds \(0.1\)"),
    ],
)
def test_a_bad_reply_is_neither_a_summary_nor_kept(tmp_path, server, behave, message):
    judge(answers(tmp_path, "2"), server)
    server.behave = behave
    with pytest.raises(RunError, match=message):
        summarize(
            tmp_path, server, max_retries=2, summary_request_timeout_seconds=0.1 if behave is Call.trickle else 60
        )
    assert not (tmp_path / PAGE).exists()
    server.behave = Call.answer
    assert "Low scores" in summarize(tmp_path, server)


def test_a_page_lasts_as_long_as_its_verdicts(tmp_path, server):
    judge(answers(tmp_path, "2"), server)
    html = summarize(tmp_path, server)
    judge(tmp_path, server, max_workers=3)
    assert (tmp_path / PAGE).exists()
    with pytest.raises(RefusedError, match="not on today's"):
        summarize(answers(tmp_path, "3"), server)
    judge(tmp_path, server)
    assert not (tmp_path / PAGE).exists()
    assert [path.read_text() for path in tmp_path.glob(f"previous/*/{PAGE}")] == [html]

    server.behave = lambda call: (write_earlier_verdicts(tmp_path, []), call.summarize())
    with pytest.raises(StoppedError, match="changed meanwhile"):
        summarize(tmp_path, server)
    assert not (tmp_path / PAGE).exists()


def test_the_earlier_tools_verdicts_alone_are_enough_and_its_page_is_kept(tmp_path, server):
    write_earlier_verdicts(tmp_path, [4, 2, 0, 3, 1])
    (tmp_path / PAGE).write_text("paid for")
    assert "R2 · q2" in summarize(tmp_path, server)
    assert [path.read_text() for path in tmp_path.glob(f"previous/*/{PAGE}")] == ["paid for"]


def test_without_a_listed_verdict_nothing_is_asked(tmp_path, server):
    judge(answers(tmp_path, ""), server)
    assert "no row has a verdict" in summarize(tmp_path, server)
    judge(answers(tmp_path, "7"), server, stats_only=True)
    html = summarize(tmp_path, server)
    assert ("stats_only" in html, "7.00" in html, server.count("summary")) == (True, True, 0)


def test_the_command_summarises_each_cell_even_if_rows_failed(tmp_path, server):
    write_sweep(tmp_path, [(at_step(step), [open_record(0, "any text"), open_record(1, "no")]) for step in (1, 2)])
    (config := tmp_path / "judge.yaml").write_text(f"base_url: {server.url}\nmodel: umpire\n")
    server.behave = lambda call: call.refuse(400) if call.candidate == "no" else call.answer()
    finish(start("judge", "--summary", "--config", config, INFERENCE_DIR=str(tmp_path), CLIENT_API_KEY=KEY), expect=3)
    assert ["Low scores" in path.read_text() for path in tmp_path.glob(f"*/{PAGE}")] == [True, True]
    assert server.count("summary") == 1
