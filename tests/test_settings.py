import re
from pathlib import Path

import pytest

from avlm.config.layers import Override
from avlm.config.resolve import CHECKOUT_ROOT, resolve_spec
from avlm.config.spec import KEYS, RunSpec
from avlm.errors import RefusedError
from avlm.inference.common.models import find_family

BASE = "model_path: org/model\ndata_path: data/eval.jsonl\n"


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def resolve(text="", encoding="utf-8", base=BASE, **flags):
        (tmp_path / "config.yaml").write_bytes((base + text).encode(encoding))
        return resolve_spec("config.yaml", [Override(key, value, "flag") for key, value in flags.items()])

    return resolve


def test_flags_beat_variables_which_beat_the_file(resolve, monkeypatch, tmp_path):
    monkeypatch.setenv("INFERENCE_NAME", "from_variable")
    monkeypatch.setenv("MAX_INFERENCE_SAMPLES", "7")
    spec = resolve("inference_name: from_file\nmax_inference_samples: 3\nvideo_fps: 4", max_inference_samples="9")

    keys = ("max_inference_samples", "inference_name", "video_fps", "max_new_tokens")
    assert [(spec.value(key), spec.source(key)) for key in keys] == [
        (9, "flag"), ("from_variable", "$INFERENCE_NAME"), (4, str(tmp_path / "config.yaml")), (256, "default"),
    ]  # fmt: skip
    assert RunSpec.model_validate_json(spec.model_dump_json(indent=2)) == spec


@pytest.mark.parametrize("value, expected", [("", "org/a"), ("null", "org/a"), ("none", None), ("org/b", "org/b")])
def test_adapter_path_variable(resolve, monkeypatch, value, expected):
    monkeypatch.setenv("ADAPTER_PATH", value)
    assert resolve("adapter_path: org/a").weights.adapter_path == expected


def test_the_explicit_list_limits_which_variables_count(resolve, monkeypatch, capsys):
    for name, value in {
        "AVLM_INFERENCE_EXPLICIT_ENV_KEYS": "RESUME",
        "RESUME": "TRUE",
        "MODEL_PATH": "org/stray",
    }.items():
        monkeypatch.setenv(name, value)
    spec = resolve()
    assert (spec.output.resume, spec.weights.model_path) == (True, "org/model")
    assert "MODEL_PATH is set but not used" in capsys.readouterr().err


def test_relative_paths_start_at_the_base_folder_and_hub_ids_pass_through(resolve, monkeypatch, tmp_path):
    resolve()
    (tmp_path / "org/adapter").mkdir(parents=True)
    monkeypatch.chdir("/")
    monkeypatch.setenv("AVLM_BASE_REPO_ROOT", str(tmp_path))
    monkeypatch.setenv("INFERENCE_CONFIG", "config.yaml")
    spec = resolve_spec(None, [Override("adapter_path", Path("org/adapter"), "flag")])

    assert (spec.weights.model_path, spec.weights.adapter_path) == ("org/model", str(tmp_path / "org/adapter"))
    assert (spec.data.data_path, spec.data.video_root) == (tmp_path / "data/eval.jsonl", tmp_path / "data")
    assert spec.run_dir == tmp_path / "avlm/inference/outputs/infer"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_as_people_type_them(resolve, encoding):
    spec = resolve(
        'inference_name: 1.10\r\nmax_new_tokens: "064"\r\nreasoning: Yes\r\nresize: "off"\r\ndtype: bf16', encoding
    )
    assert (spec.output.inference_name, spec.sampling.max_new_tokens) == ("1.10", 64)
    assert (spec.view.reasoning, spec.view.resize, spec.execution.dtype) == (True, False, "bfloat16")


@pytest.mark.parametrize(
    "text, message",
    [
        ("max_new_token: 5", "did you mean max_new_tokens"),
        ("lora_path: x", "lora_path .* is not a setting; did you mean adapter_path"),
        ("max_video_frames: None", "could mean no limit or the default; 0 is no limit"),
        ("fps: 5", "did you mean video_fps"),
        ("wandb_project: x", "wandb_project .* `avlm settings`"),
        ("video_fps: 1\nVideo-FPS: 5", "video_fps is given twice"),
        ("video_fps: fast", r"video_fps is 'fast' \(from .*config.yaml\), but should be a valid number"),
        ("video_fps: .nan", "video_fps is"),
        ("max_new_tokens: 0", "greater than 0"),
        ("max_new_tokens: [1]", "max_new_tokens is a list"),
        ("device: gpu", "auto, cpu, cuda or cuda:N"),
        ("inference_name: ../elsewhere", "inside base_output_dir"),
        ("inference_name: /etc", "inside base_output_dir"),
        ("data_path: again", "line 3: not valid YAML: data_path is set twice"),
        ("resize: [", "not valid YAML"),
        ("trust_remote_code: true", "needs engine: plain"),
        ("engine: megatron\nmodel_name: hf_vlm", "needs model_name nemotron_omni_hf, not model_name hf_vlm"),
        ("engine: plain\nexpert_model_parallel_size: 2", "only engine fast or megatron can be split"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(resolve, text, message):
    with pytest.raises(RefusedError, match=message):
        find_family(resolve(text))


def test_missing_things_are_named(resolve):
    with pytest.raises(RefusedError, match=r"(?s)model_path is not set.*data_path is not set"):
        resolve(base="")
    with pytest.raises(RefusedError, match=r"can't read .*absent\.yaml"):
        resolve_spec("absent.yaml")


def test_a_misspelt_key_is_named_before_the_missing_one(resolve):
    with pytest.raises(RefusedError, match=r"(?s)did you mean model_path.*model_path is not set"):
        resolve(base="checkpoint: x\ndata_path: y")


def test_warnings_go_with_the_settings(resolve, capsys, monkeypatch):
    monkeypatch.setenv("SKIP_UV_SYNC", "1")
    frozen = resolve("max_inference_samples_seed: 3").model_dump_json()
    (warning,) = RunSpec.model_validate_json(frozen).warnings
    assert "no effect without max_inference_samples" in warning.message
    assert "no use for SKIP_UV_SYNC" in capsys.readouterr().err


def test_words_in_any_case(resolve):
    spec = resolve("dtype: BF16\nEngine: Plain\nvideo-fps: 4\ndevice: ' CUDA:1'\nmax_inference_samples: None")
    assert (spec.execution.dtype, spec.execution.engine, spec.view.video_fps, spec.execution.device) == (
        "bfloat16",
        "plain",
        4,
        "cuda:1",
    )
    assert spec.data.max_inference_samples is None
    assert resolve("dtype: torch.float16\ninference_name: None").run_dir.name == "None"


@pytest.mark.parametrize("word", ["None", "all"])
def test_none_takes_back_the_files_limit(resolve, word):
    assert resolve("max_inference_samples: 16", max_inference_samples=word).data.max_inference_samples is None


@pytest.mark.parametrize("name", ["sft", "lora"])
def test_templates_resolve_from_any_folder_without_warnings(resolve, capsys, name):
    spec = resolve_spec(f"avlm/inference/automodel/configs/default_{name}.yaml")
    assert (spec.output.inference_name, spec.weights.adapter_path is None) == (
        f"automodel_inference_{name}",
        name == "sft",
    )
    assert capsys.readouterr().err == ""


def test_every_key_is_documented():
    assert set(KEYS) - set(re.findall(r"`(\w+)`", (CHECKOUT_ROOT / "docs/settings.md").read_text())) == set()
