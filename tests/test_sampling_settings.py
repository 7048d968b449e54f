"""The keys for sampling, thinking, confidence and the processor, on their way to a job."""

import json

import pytest

from avlm.config.launch_file import resolve_launch
from avlm.config.part import spell_value
from avlm.config.resolve import resolve_spec
from avlm.errors import RefusedError
from avlm.launch.slurm.job import BatchJob
from avlm.runs.folder import run_to_resume
from avlm.runs.job import JobSpec
from tests.support.inputs import job_of, make_spec, run_info, write_rows

FILES = {"model_path": "/m", "data_path": "/d.jsonl"}
ASKED = {
    "temperature": 0.6, "top_k": 20, "top_p": 0.95, "seed": 1, "samples": 2, "reasoning_budget": 100,
    "reasoning_grace": 10, "choice_probs": True, "processor_kwargs": {"max_pixels": 9, "size": {"a": 1, "b": 2}},
}  # fmt: skip
OTHER = {
    "temperature": 1, "top_k": 5, "top_p": 0.5, "seed": 2, "samples": 3, "reasoning_budget": 50,
    "reasoning_grace": 0, "choice_probs": False, "processor_kwargs": {"max_pixels": 9, "size": {"a": 1, "b": 3}},
}  # fmt: skip


@pytest.fixture
def from_file(tmp_path):
    def from_file(text, **flags):
        (tmp_path / "run.yaml").write_text(text)
        return job_of(tmp_path / "run.yaml", **FILES, **flags)

    return from_file


@pytest.mark.parametrize(
    "text, message",
    [
        ("top_p: 0.9", r"top_p 0.9 \(from .*run.yaml\) has no effect, as temperature is not set. Set a temperature"),
        ("top_k: 20\ntemperature: none", "top_k 20 .* has no effect"),
        ("top_k: 1", "greedy, which is the default"),
        ("seed: 0", "seed 0 .* max_inference_samples_seed"),
        ("seed: 3\ntemperature:", "seed 3 .* has no effect"),
        ("samples: 4", "samples 4 .* the same answer, because temperature is not set.* max_inference_samples"),
        ("samples: 4\ntemperature: 0", "samples 4 .* because of temperature 0.0"),
        ("samples: 1025", "samples is '1025' .* 1024"),
        ("seed: -1", "seed is '-1' .* greater than or equal to 0"),
        (f"seed: {2**32}", "seed is .* 4294967295"),
        ("temperature: 1e-6", "should be 0, which is greedy, or from 0.00001 to 100"),
        ("temperature: -1", "should be 0, which is greedy"),
        ("temperature: 1e39", "should be 0, which is greedy"),
        ("top_p: 95", "top_p is '95' .* such as 0.95"),
        ("top_p: 0", "none turns it off"),
        ("top_k: -2", "top_k is '-2'"),
        ("reasoning_budget: 0", "none is no budget, and reasoning: false is no thought"),
        ("reasoning_budget: true", "reasoning_budget is 'true' .* integer"),
        ("reasoning_grace: 8", "reasoning_grace 8 .* without reasoning_budget"),
        ("reasoning_budget: 16384", r"no room for an answer within max_new_tokens 256 \(from default\)"),
        ("reasoning_budget: 250\nreasoning_grace: 3", "with reasoning_grace 3 .* may take 256 tokens"),
        ("processor_kwargs: max_pixels=5", "processor_kwargs is .* should be a mapping, as in"),
        ("processor_kwargs: '{max_pixels:5}'", "a space after each colon"),
        ("processor_kwargs: '{a: 1, a: 2}'", "a is set twice"),
        ("processor_kwargs: {a: 1e999}", "should hold only numbers"),
        ("processor_kwargs: [a]", "processor_kwargs is a list"),
        ("vary: {processor_kwargs: {max_pixels: [1, 2]}}", "list whole mappings"),
        ("do_sample: true", "a temperature above 0 turns sampling on"),
        ("min_p: 0.1", "the only filters are top_k and top_p"),
        ("num_beams: 4", "no beam search"),
        ("n: 4", "did you mean samples"),
        ("num_return_sequences: 4", "did you mean samples"),
        ("num_samples: 4", "max_inference_samples .* or samples"),
        ("thinking_budget: 9", "did you mean reasoning_budget"),
        ("grace_period: 9", "did you mean reasoning_grace"),
        ("logprobs: 5", "choice_probs: true records"),
        ("max_pixels: 9", "as in processor_kwargs: {max_pixels"),
        ("mm_processor_kwargs: {}", "did you mean processor_kwargs"),
    ],
)
def test_what_would_be_ignored_or_unsafe_is_refused(from_file, text, message):
    with pytest.raises(RefusedError, match=message):
        from_file(text)


@pytest.mark.parametrize("key", ["temperature", "top_k", "top_p", "seed", "samples", "reasoning_budget", "video_fps"])
def test_a_boolean_is_no_number(key):
    with pytest.raises(RefusedError, match=rf"{key} is True \(from test\), but it is not a switch"):
        make_spec(**ASKED | {key: True})


@pytest.mark.parametrize("off", [0, "-1", "None"])
def test_other_tools_words_for_off_take_back_top_k(from_file, off):
    assert from_file("top_k: 20", top_k=off).common.sampling.top_k is None


def test_one_token_of_answer_is_room_enough():
    assert make_spec(reasoning_budget=250, reasoning_grace=2).sampling.max_new_tokens == 256


@pytest.mark.parametrize(
    ("switch", "followers"),
    [
        ("temperature: [0, 0.6]", {"top_p": None, "samples": 1}),
        ("reasoning: [false, true]", {"reasoning_budget": None, "reasoning_grace": 0}),
        ("reasoning_budget: [none, 100]", {"reasoning_grace": 0}),
    ],
)
def test_a_cell_that_turns_something_off_does_without_its_keys(from_file, tmp_path, switch, followers):
    given = {key: ASKED[key] for key in ("temperature", "top_p", "samples", "reasoning_budget", "reasoning_grace")}
    given.pop(switch.partition(":")[0], None)
    job = from_file("".join(f"{key}: {value}\n" for key, value in given.items()) + f"vary: {{{switch}}}")
    off, on = (run.by_key() for run in job.runs)
    assert given.items() <= on.items() and (given | followers).items() <= off.items()

    (launch := tmp_path / "launch.yaml").write_text(f"CACHE_DIR: {tmp_path}\nLOGS_DIR: {tmp_path}\nJOB_PYTHON: python")
    BatchJob(job, resolve_launch(cluster_params=str(launch))).write()
    assert [run.by_key() for run in job_of(tmp_path / "submitted_config/inference.yaml").runs] == [off, on]


def test_variables_of_other_programs_change_nothing(monkeypatch):
    before = make_spec()
    for key, value in ASKED.items():
        monkeypatch.setenv(key.upper(), str(value))
    assert make_spec() == before


@pytest.mark.parametrize(
    "given",
    [
        '{"size":{"b":[0.5,1.0],"a":null},"max_pixels":1000000,"do_resize":false,"mode":"pt"}',
        "{max_pixels: 1e6, do_resize: no, mode: pt, size: {a: ~, b: [.5, 1.0]}}",
        "{'max_pixels': 100*100*100, 'do_resize': False, 'mode': 'pt', 'size': {'a': None, 'b': [0.5, 1.0]}}",
        {"mode": "pt", "max_pixels": 10**6, "do_resize": False, "size": {"b": (0.5, 1.0), "a": None}},
    ],
)
def test_processor_kwargs_have_one_form_however_they_are_written(from_file, given):
    expected = '{"do_resize": false, "max_pixels": 1000000, "mode": "pt", "size": {"a": null, "b": [0.5, 1.0]}}'
    specs = [make_spec(processor_kwargs=given)]
    if isinstance(given, str):
        specs.append(from_file(f"processor_kwargs: {given}").common)
    assert {json.dumps(spec.view.processor_kwargs) for spec in specs} == {expected}


@pytest.mark.parametrize("empty", [{}, "{}", "none"])
def test_empty_processor_kwargs_take_back_the_files(from_file, empty):
    assert from_file("processor_kwargs: {a: 1}", processor_kwargs=empty).common.view.processor_kwargs is None


def test_cells_are_named_by_the_processor_kwargs_themselves(from_file):
    job = from_file("vary:\n  processor_kwargs: [{}, none, {b: 1, a: {c: [2, 3]}}, '{a: {c: [2, 3]}, b: 1}', {b: 2}]")
    assert job.cell_names == ["processor_kwargs=none", "a.c=2+3,b=1", "b=2"]
    recorded = [spell_value(run.by_key()["processor_kwargs"]) for run in job.runs]
    assert recorded == [cell.values["processor_kwargs"] for cell in job.sweep.cells]
    assert job_of(**FILES, vary="processor_kwargs={b: 2}").cell_names == ["b=2"]


@pytest.mark.parametrize("key", ASKED)
def test_each_key_varies_in_a_job_that_is_frozen_and_can_be_submitted_again(key, tmp_path):
    common = {name: value for name, value in ASKED.items() if name != key} | {"model_name": "qwen_vl"}
    job = job_of(**FILES, **common, base_output_dir=tmp_path, vary={key: [ASKED[key], OTHER[key]]})
    assert [run.value(key) for run in job.runs] == [ASKED[key], OTHER[key]]
    assert len({run.run_dir for run in job.runs}) == 2

    (launch := tmp_path / "launch.yaml").write_text(f"CACHE_DIR: {tmp_path}\nLOGS_DIR: {tmp_path}\nJOB_PYTHON: python")
    batch = BatchJob(job, resolve_launch(cluster_params=str(launch)))
    batch.write()
    assert JobSpec.model_validate_json(batch.folder.settings.read_bytes()) == job
    again = job_of(tmp_path / "submitted_config/inference.yaml")
    assert [run.by_key() for run in again.runs] == [run.by_key() for run in job.runs]


def test_a_greedy_runs_recorded_and_frozen_settings_are_accepted():
    job = job_of(**FILES)
    assert JobSpec.model_validate_json(job.model_dump_json()) == job
    assert make_spec(**job.common.by_key()).by_key() == job.common.by_key()


def info_of(**values):
    return run_info(1).model_copy(update={"settings": make_spec(**values).by_key()})


def write_run(folder, info):
    """With an answer, since a run without one may change."""
    info.write(folder)
    (folder / "rank_results").mkdir()
    answer = {"index": 0, "inference_status": "success", "finish_reason": "stop"}
    write_rows(folder / "rank_results/rank_0.jsonl", [answer])


def resumes(folder, **values):
    return run_to_resume(folder, info_of(**values), lambda _: (), None) is not None


@pytest.mark.parametrize("key", ASKED)
def test_a_resume_refuses_a_change_in_each_key(key, tmp_path):
    write_run(tmp_path, info_of(**ASKED))
    assert resumes(tmp_path, **ASKED | {"processor_kwargs": "{size: {b: 2, a: 1}, max_pixels: 9}"})
    with pytest.raises(RefusedError, match=f"can't resume [^ ]+: {key} was [^;]* and is [^;]*$"):
        resumes(tmp_path, **ASKED | {key: OTHER[key]})


def test_a_run_from_before_these_keys_resumes_as_the_greedy_run_that_it_was(tmp_path):
    earlier = info_of()
    earlier.settings = {key: value for key, value in earlier.settings.items() if key not in ASKED}
    write_run(tmp_path, earlier)
    assert resumes(tmp_path, processor_kwargs={})
    with pytest.raises(RefusedError, match=r"temperature was None and is 0\.6"):
        resumes(tmp_path, temperature=0.6)


def test_the_thinking_template_has_the_model_cards_settings(capsys):
    settings = resolve_spec("avlm/inference/automodel/configs/default_thinking.yaml").by_key()
    keys = ("reasoning", "temperature", "top_p", "top_k", "max_new_tokens", "reasoning_budget", "reasoning_grace")
    assert [settings[key] for key in keys] == [True, 0.6, 0.95, None, 20480, 16384, 1024]
    assert capsys.readouterr().err == ""
