"""Ranks that must stay in step, when the work doesn't go evenly."""

import os
import shutil

from tests.megatron.runs import EP, TOLERANCE, TP, largest_gap
from tests.support.inputs import hf_row, read_rows, write_rows

SPLIT = {TP: 2, EP: 2}


def test_two_replicas_with_uneven_work_and_a_clip_that_fails(new_run, rows, tmp_path):
    folder = shutil.copytree(rows.parent, tmp_path / "data")
    (folder / "broken.mp4").write_bytes(b"not a video")
    data = write_rows(folder / "rows.jsonl", [hf_row("broken.mp4", "What?"), *read_rows(rows)])
    run = new_run("megatron", data_path=data).on_megatron(4, **SPLIT)
    assert [record["error"] is None for record in run.records] == [False] + [True] * 7
    assert largest_gap(run, new_run("fast", data_path=data).on_the_fast_engine()) < TOLERANCE


def test_a_replica_over_two_nodes(new_run):
    run = new_run("megatron", **SPLIT).on_megatron(2, nodes=2)
    assert largest_gap(run, new_run("fast").on_the_fast_engine()) < TOLERANCE


def fail_on_the_second_rank():
    from avlm.families.omni.bridge.runner import OmniRunner

    prefill, prompts = OmniRunner.prefill, []

    def prefill_or_fail(runner, prompt, max_new_tokens):
        prompts.append(prompt)
        if len(prompts) == 5 and os.environ["RANK"] == "1":
            raise MemoryError
        return prefill(runner, prompt, max_new_tokens)

    OmniRunner.prefill = prefill_or_fail


def test_a_rank_that_fails_ends_its_replica_and_the_run_resumes_on_more_ranks(new_run):
    run = new_run("megatron", **SPLIT).on_megatron(2, status=1, prepare=fail_on_the_second_rank)
    assert len(read_rows(run.folder / "infer/rank_results/rank_0.jsonl")) == 4
    run.on_megatron(4, resume=True)
    assert largest_gap(run, new_run("fast").on_the_fast_engine()) < TOLERANCE

    passes = run.noted("tokens")
    assert run.on_megatron(2, resume=True).noted("tokens") == passes


def fail_to_load_on_the_second_rank():
    from avlm.families.omni.bridge import model

    def run_out_of_memory(*_):
        raise MemoryError

    if os.environ["RANK"] == "1":
        model.load_weights = run_out_of_memory


def test_a_rank_that_fails_while_loading_leaves_none_waiting(new_run):
    run = new_run("megatron", **SPLIT).on_megatron(2, status=1, prepare=fail_to_load_on_the_second_rank)
    assert not (run.folder / "rank0.log").exists()


def fail_to_encode_sound():
    from avlm.families.omni.bridge.runner import OmniRunner

    encode = OmniRunner.encode

    def encode_or_fail(runner, media):
        if "input_features" in media:
            raise MemoryError("no room for sound")
        return encode(runner, media)

    OmniRunner.encode = encode_or_fail


def test_on_one_rank_an_error_fails_only_its_clip(new_run):
    run = new_run("megatron").on_megatron(prepare=fail_to_encode_sound)
    failed = "MemoryError: no room for sound"
    assert [record["error"] for record in run.records] == [failed, None, failed, failed, failed, failed, None]
