"""avlm judge, through the real client, against a server that misbehaves."""

import signal
import threading
import time

import pytest

from avlm.errors import RefusedError, StoppedError
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.run import judge_folder
from avlm.runs.folder import move_aside
from tests.evals.folders import failed_record, open_record, read_json, record, start, write_run
from tests.evals.judge_server import Call
from tests.launch.site import finish

KEY = "sk-not-a-real-key"
DETAILS, SUMMARY = "llm_judge/llm_judge_predictions.json", "llm_judge/llm_judge_results.json"


def answers(folder, *texts):
    return write_run(folder, [open_record(number, text) for number, text in enumerate(texts)])


def judge(folder, server, **settings):
    settings = {"base_url": server.url, "model": "umpire", "retry_delay": 0, "api_rate_limit": 0, **settings}
    judge_folder(folder, JudgeConfig(**settings), KEY)
    return read_json(folder / DETAILS)


def scores(details):
    return [entry["score"] for entry in details["results"]]


def test_both_files_and_both_means(tmp_path, server):
    rows = [open_record(0, "10"), open_record(1, "7", **{"class": "lob"}), open_record(2, "4"), open_record(3, "")]
    rows += [failed_record(4, evaluation_type="open_ended"), open_record(5, "9", truth=""), record(6)]
    details = judge(write_run(tmp_path, rows), server, result_fields="id, score, class")

    assert sorted(server.candidates()) == ["10", "4", "7"]
    call = server.calls[0]
    assert (call.path, call.headers["Authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert [call.body[key] for key in ("model", "temperature", "max_tokens")] == ["umpire", 0, 1000]
    assert details["results"][3] == {"id": "q3", "score": 0, "class": "winner", "error": "the prediction is empty"}
    assert details["error_counts_by_category"] == {"missing_pred": 2, "missing_gt": 1}
    assert details["metadata"]["prompt"]["source"] == "built-in"
    keys = ("total_entries", "successful_evaluations", "explicit_errors", "success_rate", "mean_score", "std_dev")
    assert [details["statistics"][key] for key in keys] == [6, 3, 3, 50, 7, 3]
    summary = read_json(tmp_path / SUMMARY)
    assert (summary["mean_score"], summary["mean_score_with_unanswered"]) == (7, 23 / 5)
    assert list(summary["score_distribution"].values()) == [1, 0, 1, 0, 1]
    assert [summary["per_class"][name]["num_failed"] for name in ("lob", "winner")] == [0, 3]

    assert scores(judge(tmp_path, server, drop_failed=True)) == [10, 7, 4]
    brief = judge(tmp_path, server, stats_only=True, max_llm_judge_samples=2)
    assert (brief["results"], brief["statistics"]["mean_score"], len(server.calls)) == ([], 8.5, 3)


def test_a_reply_may_come_in_parts(tmp_path, server):
    server.behave = lambda call: call.say([{"type": "thinking"}, {"type": "text", "text": '{"score": 7}'}])
    assert scores(judge(answers(tmp_path, "1"), server)) == [7]


def test_requests_run_side_by_side(tmp_path, server):
    together = threading.Barrier(4, timeout=60)
    server.behave = lambda call: (together.wait(), call.grade())
    assert scores(judge(answers(tmp_path, *"12345678"), server, max_workers=4)) == list(range(1, 9))


def test_a_rerun_pays_only_for_what_changed(tmp_path, server):
    judge(answers(tmp_path, "1", "2", "3"), server)
    with (tmp_path / "llm_judge/verdicts.jsonl").open("a") as ledger:
        ledger.write('{"request": "torn')
    assert scores(judge(answers(tmp_path, "1", "9", "3"), server)) == [1, 9, 3]
    move_aside(tmp_path)
    assert scores(judge(answers(tmp_path, "1", "9", "8"), server)) == [1, 9, 8]
    assert server.candidates()[3:] == ["9", "8"]
    judge(tmp_path, server, system_prompt="It is tennis.")
    assert len(server.calls) == 8


def test_a_throttled_judge_is_left_alone_for_as_long_as_it_asks(tmp_path, server):
    server.behave = lambda call: call.refuse(429, Retry_After=0.3) if call.number <= 2 else call.grade()
    assert scores(judge(answers(tmp_path, "5"), server, max_retries=1)) == [5]
    first, second, third = (call.arrived for call in server.calls)
    assert min(second - first, third - second) >= 0.3


def test_a_quota_that_is_used_up_stops_the_judge(tmp_path, server):
    server.behave = lambda call: call.refuse(429, Retry_After="Fri, 01 Jan 2100 00:00:00 GMT")
    with pytest.raises(StoppedError, match="asks for a longer wait"):
        judge(answers(tmp_path, *"123"), server, max_workers=1)
    assert len(server.calls) == 1


def test_requests_keep_their_distance(tmp_path, server):
    started = time.monotonic()
    judge(answers(tmp_path, *"1234"), server, api_rate_limit=0.2)
    assert server.calls[-1].arrived - started >= 0.6


@pytest.mark.parametrize("limit", ["request_timeout_seconds", "per_entry_timeout_seconds"])
def test_a_reply_that_never_ends_is_given_up(tmp_path, server, limit):
    server.behave = Call.trickle
    details = judge(answers(tmp_path, "5"), server, max_retries=2, **{limit: 0.2})
    assert details["error_counts_by_category"] == {"timeout": 1}
    assert details["failures"] == [{"id": "q0", "error": f"no reply within {limit} (0.2)"}]


def test_rubbish_fails_its_own_row_and_is_asked_for_again_next_time(tmp_path, server):
    behaviours = {
        "1": lambda call: call.say("Quite good, 8 out of 10"),
        "2": lambda call: call.say(None, "length"),
        "3": lambda call: call.reply(200, "<html>Sign in</html>"),
        "4": lambda call: call.refuse(400, f"too long for {KEY}"),
        "5": lambda call: call.refuse(503) if call.attempt < 4 else call.grade(),
        "6": lambda call: call.say(f'{{"score": 6, "reasoning": "{KEY} \\ud800"}}'),
    }
    server.behave = lambda call: behaviours[call.candidate](call)
    details = judge(answers(tmp_path, *behaviours), server, max_retries=4)
    assert scores(details) == [0, 0, 0, 0, 5, 6]
    assert [server.candidates().count(candidate) for candidate in behaviours] == [3, 3, 4, 1, 4, 1]
    assert details["error_counts_by_category"] == {"parse_error": 1, "empty_response": 1, "api_failed": 2}
    assert "raise max_tokens" in details["failures"][1]["error"]
    assert not any(KEY in path.read_text() for path in (tmp_path / "llm_judge").iterdir())

    server.behave, server.calls = Call.grade, []
    assert scores(judge(tmp_path, server)) == [1, 2, 3, 4, 5, 6]
    assert sorted(server.candidates()) == ["1", "2", "3", "4"]


def test_a_server_that_dies_midway_stops_the_judge_and_loses_no_verdict(tmp_path, server):
    server.behave = lambda call: call.grade() if call.number <= 5 else None
    answers(tmp_path, *(f"rally {number} 8" for number in range(40)))
    with pytest.raises(StoppedError, match="20 failures in a row"):
        judge(tmp_path, server, max_workers=1, max_retries=1)
    assert (len(server.calls), read_json(tmp_path / SUMMARY)["num_failed"]) == (25, 35)

    server.behave, server.calls = Call.grade, []
    assert scores(judge(tmp_path, server)) == [8] * 40
    assert len(server.calls) == 35


def test_rows_that_always_fail_do_not_keep_a_rerun_from_the_rest(tmp_path, server):
    server.behave = lambda call: call.refuse(500) if call.candidate.endswith("1") else call.grade()
    answers(tmp_path, *(f"rally {number} {1 + number % 2}" for number in range(44)))
    judge(tmp_path, server, max_workers=1, max_retries=1, max_llm_judge_samples=40)
    with pytest.raises(StoppedError, match="20 failures in a row"):
        judge(tmp_path, server, max_workers=1, max_retries=1)
    assert read_json(tmp_path / SUMMARY)["num_success"] == 22


def test_a_refused_key_ends_it_at_once_and_is_not_repeated(tmp_path, server):
    server.behave = lambda call: call.refuse(401, f"Incorrect key: {KEY}")
    with pytest.raises(RefusedError, match=r"Incorrect key: \$CLIENT_API_KEY"):
        judge(answers(tmp_path, *"123"), server, max_workers=1)
    assert len(server.calls) == 1


def test_verdicts_on_predictions_that_changed_meanwhile_are_not_published(tmp_path, server):
    server.behave = lambda call: (answers(tmp_path, "a longer 2"), call.grade())
    with pytest.raises(StoppedError, match="changed meanwhile"):
        judge(answers(tmp_path, "1"), server)
    assert not (tmp_path / DETAILS).exists()


def test_the_earlier_tools_verdicts_are_kept(tmp_path, server):
    (answers(tmp_path, "1") / "llm_judge").mkdir()
    (tmp_path / DETAILS).write_text("paid for")
    server.behave = lambda call: call.refuse(401)
    with pytest.raises(RefusedError):
        judge(tmp_path, server)
    assert (tmp_path / DETAILS).read_text() == "paid for"

    server.behave = Call.grade
    assert scores(judge(tmp_path, server)) == scores(judge(tmp_path, server)) == [1]
    assert [path.read_text() for path in tmp_path.glob(f"previous/*/{DETAILS}")] == ["paid for"]


def test_the_command_survives_ctrl_c_and_reports_failed_rows(tmp_path, server):
    config = tmp_path / "judge.yaml"
    config.write_text(f"base_url: {server.url}\nmodel: umpire\nmax_workers: 1\n")
    is_hanging = threading.Event()
    server.behave = lambda call: call.grade() if call.candidate == "1" else (is_hanging.set(), call.trickle())
    judging = start("judge", answers(tmp_path, *"123"), "--config", config, CLIENT_API_KEY=KEY)
    assert is_hanging.wait(120)
    judging.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(judging, expect=4).stderr

    server.behave = lambda call: call.refuse(400)
    variables = {"CLIENT_API_KEY": KEY, "VLM_SCORER_CONFIG": str(config), "MAX_LLM_JUDGE_SAMPLES": "2"}
    assert "no verdict for 1 of the rows: HTTP 400" in finish(start("judge", tmp_path, **variables), expect=3).stderr
    assert server.candidates() == ["1", "2", "2"]
