"""avlm judge, through the real client, against a server that misbehaves."""

import json
import signal
import threading
import time

import pytest

from avlm.errors import RefusedError, StoppedError
from avlm.evals.judge.config import JudgeConfig
from avlm.evals.judge.ledger import request_key
from avlm.evals.judge.prompt import JudgePrompt
from avlm.evals.judge.run import judge_folder
from avlm.evals.judge.saved import read_saved
from avlm.evals.predictions import Predictions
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


def test_an_account_without_quota_stops_the_judge_with_the_cause(tmp_path, server):
    server.behave = lambda call: call.grade() if call.number == 1 else call.refuse(429, "Pay up", "insufficient_quota")
    with pytest.raises(StoppedError, match=r"has insufficient quota \(HTTP 429: Pay up\)"):
        judge(answers(tmp_path, *"123"), server, max_workers=1, per_entry_timeout_seconds=2)
    assert (len(server.calls), scores(read_json(tmp_path / DETAILS))) == (2, [1, 0, 0])


def test_a_draft_is_no_verdict_whatever_ended_it(tmp_path, server):
    endings = {"1": "abort", "2": None, "3": "some_other_word"}
    server.behave = lambda call: call.say('Draft: {"score": 9} but wait, the', endings[call.candidate])
    details = judge(answers(tmp_path, *endings), server, max_retries=1)
    assert scores(details) == [0, 0, 0]
    server.behave = lambda call: call.say('{"score": 9}', endings[call.candidate])
    assert scores(judge(tmp_path, server, max_retries=1)) == [0, 9, 9]


def test_a_filtered_or_refused_request_is_named_and_not_repeated(tmp_path, server):
    behaviours = {
        "1": lambda call: call.say('{"score": 1}', "content_filter"),
        "2": lambda call: call.say(None, refusal="Not this one."),
        "3": lambda call: call.say([{"type": "refusal", "refusal": "Nor this."}]),
        "4": lambda call: call.refuse(400, "Filtered", "content_filter"),
    }
    server.behave = lambda call: behaviours[call.candidate](call)
    details = judge(answers(tmp_path, *behaviours, ""), server)
    assert len(server.calls) == 4
    assert [failure["error"] for failure in details["failures"][:4]] == [
        "the endpoint's content filter stopped the reply (finish_reason content_filter)",
        "the judge refused: Not this one.",
        "the judge refused: Nor this.",
        "the endpoint's content filter refused the request (HTTP 400: Filtered)",
    ]
    assert details["statistics"]["mean_score_with_unanswered"] is None  # and not the empty answer's 1


def test_a_draft_in_a_reply_that_was_cut_off_is_no_verdict(tmp_path, server):
    server.behave = lambda call: call.say('My first thought is {"score": 9}', "length")
    details = judge(answers(tmp_path, "1"), server, max_completion_tokens=50)
    assert scores(details) == [0]
    assert details["failures"][0]["error"].endswith("cut off at the token limit, so raise max_completion_tokens")


def test_a_query_is_sent_and_only_its_api_version_is_shown_or_stored(tmp_path, server, capsys):
    server.behave = lambda call: call.grade() if call.candidate == "7" else call.refuse(400, f"Bad {call.path}")
    query = "api-version=2024-10-21&code=hunter%2Ftwo"
    details = judge(answers(tmp_path, "7", "8"), server, base_url=f"{server.url}/?{query}")
    assert (scores(details), server.calls[0].path) == ([7, 0], f"/v1/chat/completions?{query}")
    assert details["metadata"]["base_url"] == f"{server.url}?api-version=2024-10-21&..."
    server.behave = lambda call: call.refuse(404, "No hunter/two")
    with pytest.raises(RefusedError, match="api-version") as refusal:
        judge(tmp_path, server, base_url=f"{server.url}/chat/completions?{query}")
    assert server.calls[-1].path == server.calls[0].path
    stored = [path.read_text() for path in (tmp_path / "llm_judge").iterdir()]
    assert "hunter" not in "".join([*stored, *capsys.readouterr(), str(refusal.value)])


def test_the_table_leads_with_the_mean_that_counts_unanswered_rows(tmp_path, server, capsys):
    judge(answers(tmp_path, "9", "", "8"), server, max_llm_judge_samples=2)
    line = capsys.readouterr().out.splitlines()[2]
    assert line.split() == ["sample", "2", "5.00", "-", "1", "9.00", "0"]


def test_every_row_that_is_left_out_for_its_ground_truth_is_named(tmp_path, server):
    truths = ["A lob.", "", "N/A", "null"]
    judge(write_run(tmp_path, [open_record(number, "7", truth) for number, truth in enumerate(truths)]), server)
    expected = ["3 open-ended rows have no ground_truth, and are left out: q1, q2, q3"]
    assert read_json(tmp_path / SUMMARY)["warnings"] == read_saved(Predictions.read(tmp_path)).caveats == expected


def test_verdicts_saved_without_a_finish_reason_are_kept_unless_they_look_cut_off(tmp_path, server):
    replies = ['```json\n{"score": 9}\n```', 'Here: {"score": 9}', '{"score": 9} Hope it helps!']
    replies += ['So far {"score": 9}, but the reference says.', '{"score": 9} but wait, the']
    server.behave = lambda call: call.say(replies[int(call.candidate) - 1])
    assert scores(judge(answers(tmp_path, *"12345"), server)) == scores(judge(tmp_path, server)) == [9] * 5
    assert len(server.calls) == 5

    ledger, details = tmp_path / "llm_judge/verdicts.jsonl", read_json(tmp_path / DETAILS)
    ledger.write_text(ledger.read_text().replace(', "finished": true', ""))
    del details["metadata"]["cut_off_replies_fail"]
    (tmp_path / DETAILS).write_text(json.dumps(details))
    reported = read_saved(Predictions.read(tmp_path)).judged
    assert [getattr(result, "score", None) for _, result in reported] == [9, 9, 9, None, None]
    server.behave = Call.grade
    assert scores(judge(tmp_path, server)) == [9, 9, 9, 4, 5]


def test_a_request_keeps_the_key_that_format_1_filed_it_under(tmp_path):
    (row,) = Predictions.read(write_run(tmp_path, [open_record(0, "7", metadata={"shots": 4})])).rows
    config = JudgeConfig(base_url="http://127.0.0.1:1/v1/", model="umpire")
    key = request_key(config.base_url, JudgePrompt(config).request(row))
    assert key == "f1bc8287844d54fc554175968a6589f707ed9442ebe91830995080e3e017eba8"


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
