"""The state of a run folder whose newest job has left the queue, or hasn't answered anything yet."""

from datetime import timedelta

import pytest

from avlm.errors import ExitStatus
from avlm.launch.slurm import commands
from avlm.launch.slurm.job_folder import JobFolder
from avlm.launch.slurm.state import read_status_with_slurm
from avlm.runs.info import Attempt, now
from avlm.runs.status import SubmittedJob, write_submitted
from tests.support.inputs import run_info

HOUR = timedelta(hours=1)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "queue", lambda _: {})
    (tmp_path / "job_1").mkdir()
    return JobFolder(tmp_path / "job_1")


def status(job, *attempts, resumes=False):
    """The job was submitted two hours ago."""
    run_dir = job.path.parent / "run"
    (run_dir / "status").mkdir(parents=True)
    info = run_info(7)
    info.attempts += attempts
    info.write(run_dir)
    note = {"job_id": "41", "name": "mine", "account": None, "log": job.path / "log", "submitted": now() - 2 * HOUR}
    write_submitted(run_dir, [SubmittedJob(**note, folder=job.path, resumes=resumes)])
    return read_status_with_slurm(run_dir)


def finished(hours_ago):
    return Attempt(outcome="finished", started=now() - hours_ago * HOUR, ended=now() - hours_ago * HOUR)


def refuse(job):
    job.leave_cause(ExitStatus.REFUSED, "no such model")
    job.exit_status_file.write_text("2")


@pytest.mark.parametrize("hours_ago", [3, 1])  # before the submission, and while the job was queued
def test_a_refused_job_is_not_hidden_by_the_run_before_it(job, hours_ago):
    refuse(job)
    run = status(job, finished(hours_ago))
    assert (run.state, run.cause, run.rows) == ("refused", "no such model", None)
    assert (run.earlier_run.state, run.earlier_run.rows) == ("finished", 7)


@pytest.mark.parametrize(
    ("started", "exit_status", "state"),
    [(True, "1", "crashed"), (True, "4", "stopped"), (True, "", "dead"), (False, "", "not started")],
)
def test_nor_is_a_job_that_ended_in_any_other_way_before_its_first_row(job, started, exit_status, state):
    if started:
        job.winner_link.symlink_to("41")
    if exit_status:
        job.exit_status_file.write_text(exit_status)
    run = status(job, finished(3))
    assert (run.state, run.rows, run.earlier_run.rows) == (state, None, 7)


def test_a_queued_job_has_no_rows_yet(job, monkeypatch):
    monkeypatch.setattr(commands, "queue", lambda _: {"41": commands.QueueEntry("41", "PENDING", "", "", "", "mine")})
    run = status(job, finished(3))
    assert (run.state, run.rows, run.earlier_run.rows) == ("queued", None, 7)


@pytest.mark.parametrize("is_requeue", [True, False])
def test_a_refused_requeue_or_resume_keeps_its_rows(job, is_requeue):
    refuse(job)
    attempt = Attempt(outcome="stopped", started=now() - HOUR, launch_id=job.launch_id if is_requeue else "other")
    run = status(job, attempt, resumes=not is_requeue)
    assert (run.state, run.cause, run.rows, run.earlier_run) == ("refused", "no such model", 7, None)


def test_a_later_run_leaves_the_refusal_behind(job):
    refuse(job)
    run = status(job, finished(-1))
    assert (run.state, run.cause, run.rows, run.slurm_jobs) == ("finished", None, 7, [])
