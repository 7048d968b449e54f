"""FP8 and NVFP4 checkpoints that ModelOpt wrote, against its own logits; see tests/fixtures/README.md."""

import json
import shutil
import tarfile
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

import avlm
from avlm.checkpoints import fingerprint
from avlm.checks.trial import compare_engines
from avlm.engine.jobs import ClipJob, Request, Sampling
from avlm.engine.replica import Replica
from avlm.errors import RefusedError
from avlm.families.loaded import Placement
from avlm.families.omni import arithmetic, resident
from avlm.families.omni.model import allocate_model
from avlm.families.omni.names import hub_name
from avlm.runs.info import RunInfo
from tests.checkpoints.helpers import (
    IN_PROJ,
    assert_same_weights,
    edit_json,
    edit_tensors,
    export_spec,
    family_of,
    find_sources,
    load,
    low_rank,
    run_loader,
    save_adapter,
    trained_settings,
)
from tests.driver.test_split import EP, ETP, TP, report_to
from tests.support import tiny_vlms
from tests.support.engines import LogitsLog, answer_all
from tests.support.forked_ranks import Launcher
from tests.support.inputs import hf_row, make_spec, write_clip, write_rows

FP8 = torch.float8_e4m3fn
LAYERS = "language_model.model.layers"
MAMBA, EXPERT, MLP = f"{LAYERS}.0.mixer.in_proj", f"{LAYERS}.1.mixer.experts.2.up_proj", f"{LAYERS}.3.mixer.up_proj"
STEPS = 7  # enough to write a state and read it again; the oracle has logits for the last few
each_format = pytest.mark.parametrize("name", ["fp8", "nvfp4"])


@pytest.fixture(scope="module")
def modelopt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelopt")
    with tarfile.open(Path(__file__).parents[1] / "fixtures/modelopt.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def oracle(modelopt):
    return load_file(modelopt / "logits.safetensors")


@pytest.fixture
def edited(modelopt, tmp_path):
    def copy(name, change=lambda _: None):
        folder = shutil.copytree(modelopt / name, tmp_path / name)
        edit_tensors(folder / "model.safetensors", change)
        return folder

    return copy


def stay_quantised(set_attribute=setattr):
    """As on a recent GPU."""
    set_attribute(arithmetic, "why_placement_dequantises", lambda *_: None)


@pytest.fixture
def models(monkeypatch):
    """Each that is allocated."""
    made = []
    monkeypatch.setattr(resident, "allocate_model", lambda *given: made.append(allocate_model(*given)) or made[-1])
    return made


def load_on(place, model_path, dtype=torch.bfloat16, **values):
    spec = make_spec(model_path=model_path, **values)
    return family_of(spec).load(spec, find_sources(spec), Placement(torch.device(place), dtype))


def distances(loaded, oracle, expected):
    """By row and step, as a share of the logits' length."""
    prompts, log = oracle["tokens"].numpy(), LogitsLog()
    requests = [
        Request(row, tokens[: 1 - STEPS], 0, Sampling(STEPS), lambda _: False, script=tokens[1 - STEPS :].tolist())
        for row, tokens in enumerate(prompts)
    ]
    outcomes = answer_all(loaded.start_engine(log), [ClipJob([request], {}) for request in requests])
    logits = torch.stack([log.of(outcomes[row]) for row in range(len(prompts))])
    return [distance(logits[:, -oracle[name].shape[1] :], oracle[name]) for name in expected]


def distance(logits, expected):
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1)


@each_format
@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_dequantised_logits_are_modelopts(modelopt, oracle, name, engine):
    loaded = run_loader(modelopt / name, engine=engine)
    (found,) = distances(loaded, oracle, [f"{name} unrounded"])
    assert found.max() < 1e-5
    assert loaded.details["arithmetic"].startswith("dequantised to float32")
    assert loaded.details["KV cache"].endswith("2 scales for it are not used" if name == "fp8" else "not quantised")


@each_format
def test_layers_that_stay_quantised_round_activations_as_modelopt_does(modelopt, oracle, name, monkeypatch):
    stay_quantised(monkeypatch.setattr)
    (found,) = distances(run_loader(modelopt / name), oracle, [f"{name} rounded"])
    # Another order of adding may tip one activation over to the next FP8 number, and that row with it.
    assert (found.amax(dim=1) < 1e-5).sum() >= len(found) - 2


@each_format
def test_in_bfloat16_the_error_is_that_of_rounding_activations(modelopt, oracle, name, device, monkeypatch):
    """16-bit errors tip some activations over. If all were rounded anew, two runs would be sqrt(2) noises apart."""
    if device.type == "cpu":
        stay_quantised(monkeypatch.setattr)
    elif torch.cuda.get_device_capability(device) < arithmetic.LEAST_CAPABILITY:
        pytest.skip("needs FP8 arithmetic")
    loaded = load_on(device, modelopt / name, batch_size=4)
    assert loaded.details["arithmetic"].startswith("FP8")
    assert ("NVFP4" in loaded.details["arithmetic"]) == (name == "nvfp4")
    rounded, unrounded = distances(loaded, oracle, [f"{name} rounded", f"{name} unrounded"])
    noise = distance(oracle[f"{name} unrounded"], oracle[f"{name} rounded"]).median()
    assert rounded.median() < 1.5 * noise
    assert unrounded.median() > 0.5 * noise


@each_format
def test_any_device_dequantises_for_the_plain_engine_or_float32(modelopt, name, device, models):
    expected = load(modelopt / name).model
    load_on(device, modelopt / name, torch.float32)
    assert_same_weights(models[-1].cpu(), expected)
    load_on(device, modelopt / name, engine="plain")
    assert models[-1].get_submodule(MAMBA).weight.cpu().equal(expected.get_submodule(MAMBA).weight.bfloat16())


def test_an_older_gpu_dequantises(monkeypatch):
    ask = partial(arithmetic.why_placement_dequantises, make_spec().execution)
    for capability, dequantises in {(8, 6): True, (8, 9): False, (10, 0): False}.items():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, answer=capability: answer)
        assert bool(ask(Placement(torch.device("cuda"), torch.float16))) == dequantises


@each_format
def test_the_hubs_names_and_other_spellings_load_alike(modelopt, edited, name):
    def respell(tensors):
        for key in [key for key in tensors if key.startswith("language_model.")]:
            tensor = tensors.pop(key)
            if not key.endswith(("k_scale", "v_scale")):
                tensors[hub_name(key)] = tensor.reshape(tensor.shape or 1)

    folder = edited(name, respell)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    assert_same_weights(load(folder).model, load(modelopt / name).model)


def test_what_the_engine_cant_run_is_dequantised_beside_what_it_can(modelopt, edited, models, monkeypatch):
    packed = load_file(modelopt / "nvfp4/model.safetensors")

    def mix(tensors):
        del tensors[f"{MAMBA}.input_scale"]
        for leaf in ("weight", "weight_scale", "weight_scale_2"):
            tensors |= {f"{module}.{leaf}": packed[f"{EXPERT}.{leaf}"].clone() for module in (EXPERT, MLP)}
        head = tensors["language_model.lm_head.weight"]
        scales = {f"language_model.lm_head.{leaf}": torch.tensor(0.25) for leaf in ("weight_scale", "input_scale")}
        tensors |= scales | {"language_model.lm_head.weight": (4 * head).to(FP8)}

    folder = edited("fp8", mix)
    expected = load(folder).model.state_dict()
    assert expected[f"{MLP}.weight"].equal(
        load(modelopt / "nvfp4").model.state_dict()[f"{LAYERS}.1.mixer.experts.up_proj"][2]
    )
    stay_quantised(monkeypatch.setattr)
    assert "15 of 37 matrices dequantised" in run_loader(folder).details["arithmetic"]
    found = models[-1].state_dict()
    stack = f"{LAYERS}.1.mixer.experts"
    for key in (
        f"{MAMBA}.weight",
        f"{MLP}.weight",
        f"{stack}.up_proj",
        f"{stack}.down_proj",
        "language_model.lm_head.weight",
    ):
        assert found[key].equal(expected[key])
    assert found[f"{LAYERS}.4.mixer.experts.up_proj"].dtype == FP8


def put(key, value):
    return lambda tensors: tensors.update({key: value(tensors[key]) if callable(value) else torch.as_tensor(value)})


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("fp8", lambda t: t.pop(f"{MAMBA}.weight_scale"), "lacks its weight_scale"),
        ("nvfp4", lambda t: t.pop(f"{EXPERT}.weight_scale_2"), "lacks its weight_scale_2"),
        ("fp8", put(f"{MAMBA}.weight_scale", torch.ones(320)), r"\[320\] and not one number"),
        ("fp8", put(f"{EXPERT}.input_scale", 0.0), "input_scale is 0.0"),
        ("fp8", put(f"{EXPERT}.weight_scale", torch.nan), "weight_scale is nan"),
        ("nvfp4", put(f"{EXPERT}.weight_scale_2", torch.inf), "weight_scale_2 is inf"),
        ("nvfp4", put(f"{EXPERT}.weight_scale", lambda scales: scales[:, :1]), "for every 16 inputs"),
        ("nvfp4", put(f"{EXPERT}.pre_quant_scale", torch.ones(32)), "pre_quant_scale, so it is quantised in a way"),
        ("fp8", put(f"{MAMBA}.weight", lambda codes: codes.bfloat16()), "no place for .*in_proj.input_scale"),
        ("fp8", put(f"{MAMBA}.weight", lambda codes: codes[:16]), r"has the shape \[16, 32\]"),
        ("fp8", put(f"{MAMBA}.weight", lambda codes: codes.view(torch.float8_e5m2)), "is F8_E5M2"),
        ("fp8", put(f"{LAYERS}.0.mixer.D", lambda values: values.to(FP8)), "can't be loaded quantised"),
    ],
)
def test_a_dry_load_refuses_faulty_scales_and_other_methods(edited, name, change, message):
    with pytest.raises(RefusedError, match=message):
        load_on("meta", edited(name, change))


@pytest.mark.parametrize("stays", [False, True])
def test_a_block_scale_that_is_no_number_is_refused_when_read(edited, stays, monkeypatch):
    if stays:
        stay_quantised(monkeypatch.setattr)
    with pytest.raises(RefusedError, match="negative or NaN"):
        run_loader(edited("nvfp4", lambda t: t[f"{EXPERT}.weight_scale"].view(torch.uint8)[5, 1].fill_(0x7F)))


@pytest.mark.parametrize(
    "file, change, message",
    [
        ("config.json", lambda c: c["quantization_config"].update(quant_method="gptq"), "quant_method gptq"),
        (
            "hf_quant_config.json",
            lambda c: c["quantization"]["quantized_layers"][EXPERT].update(quant_algo="X"),
            "algo X",
        ),
        ("hf_quant_config.json", lambda c: c.update(c.pop("quantization"), quant_algo="int8"), "algo INT8"),
    ],
)
def test_a_config_that_names_another_method_is_refused(edited, file, change, message):
    edit_json((folder := edited("nvfp4")) / file, change)
    with pytest.raises(RefusedError, match=message):
        load_on("meta", folder)


def test_codes_that_were_saved_as_bfloat16_without_their_scales_are_refused(edited):
    def widen(tensors):
        for key, tensor in list(tensors.items()):
            if key.endswith("_scale"):
                del tensors[key]
            elif tensor.dtype == FP8:
                tensors[key] = tensor.bfloat16()

    with pytest.raises(RefusedError, match="declared quantised"):
        load_on("meta", folder := edited("fp8", widen))
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    edit_json(folder / "hf_quant_config.json", lambda config: config["quantization"].update(quant_algo=None))
    assert load_on("meta", folder)


def test_weights_that_dont_fit_are_said_to_be_dequantised(modelopt, monkeypatch):
    monkeypatch.setattr(resident, "allocate_model", Mock(side_effect=RefusedError("too large")))
    with pytest.raises(RefusedError, match=r"too large\. They are dequantised, as the engine is plain"):
        load_on("meta", modelopt / "fp8", engine="plain")


def test_an_adapter_may_change_only_what_is_not_quantised(modelopt, tmp_path, models, monkeypatch):
    query = f"{LAYERS}.2.mixer.q_proj"
    a, b = low_rank((64, 32))
    adapter = save_adapter(tmp_path / "lora", {query: (a, b)})
    with pytest.raises(RefusedError, match=r"stores quantised.*q_proj.*BF16 base"):
        load(modelopt / "fp8", adapter_path=adapter)

    stay_quantised(monkeypatch.setattr)
    base = run_loader(modelopt / "nvfp4")
    expected = {key: tensor.clone() for key, tensor in models[-1].state_dict().items()}
    expected[f"{query}.weight"] += 2 * b @ a
    base.variant(*trained_settings(modelopt / "nvfp4", adapter_path=adapter)).apply()
    for key, tensor in models[-1].state_dict().items():
        torch.testing.assert_close(tensor.float(), expected[key].float())


def test_fp8_is_never_taken_for_plain_numbers(modelopt, native, tmp_path):
    adapter = save_adapter(tmp_path / "lora", {IN_PROJ: [factor.to(FP8) for factor in low_rank((136, 32))]})
    with pytest.raises(RefusedError, match=r"lora_A.weight is torch.float8_e4m3fn"):
        load(native, adapter_path=adapter)
    with pytest.raises(RefusedError, match="an export can't be"):
        export_spec(make_spec(model_path=modelopt / "fp8"), tmp_path / "export")
    folder = tiny_vlms.save(tmp_path / "vlm", *tiny_vlms.make_smolvlm())
    edit_tensors(folder / "model.safetensors", put("lm_head.weight", lambda values: values.to(FP8)))
    with pytest.raises(RefusedError, match=r"stores lm_head.weight quantised"):
        run_loader(folder, model_name="hf_vlm")


def test_a_sampled_fingerprint_covers_each_scale(modelopt, edited, monkeypatch):
    monkeypatch.setattr(fingerprint, "WHOLE_BYTES", 0)
    folder = edited("nvfp4")
    seen = [find_sources(make_spec(model_path=folder)).fingerprints()["weights"]]
    for key in (f"{MAMBA}.input_scale", f"{EXPERT}.weight_scale", f"{EXPERT}.weight_scale_2"):
        edit_tensors(folder / "model.safetensors", put(key, lambda scale: (scale.float() / 2).to(scale.dtype)))
        seen.append(find_sources(make_spec(model_path=folder)).fingerprints()["weights"])
    assert len(set(seen)) == len(seen)


@each_format
def test_a_dry_load_counts_the_bytes_that_the_device_would_hold(modelopt, name, monkeypatch):
    on_gpu, on_cpu = (load_on("meta", modelopt / name, device=device) for device in ("auto", "cpu"))
    assert on_cpu.weight_bytes == load_on("cpu", modelopt / name).weight_bytes > on_gpu.weight_bytes
    assert "GPU assumed" in on_gpu.details.keys() - on_cpu.details.keys()
    assert on_gpu.working_bytes(1000) == on_cpu.working_bytes(1000)
    stay_quantised(monkeypatch.setattr)
    assert on_gpu.weight_bytes == load_on("cpu", modelopt / name).weight_bytes


@pytest.fixture
def job(modelopt, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", frames=10)
    rows = [hf_row(clip, f"{word}?\n(A) yes\n(B) no", id=word, evaluation_type="mcq") for word in ("In", "Out", "Let")]
    files = {"model_path": modelopt / "nvfp4", "data_path": write_rows(tmp_path / "rows.jsonl", rows)}
    return files | {"base_output_dir": tmp_path / "out", "max_new_tokens": 2, "device": "cpu", "decode_workers": 1}


def test_a_sweep_records_each_cells_arithmetic_and_a_resume_keeps_it(modelopt, native, job, monkeypatch):
    from tests.evals.test_compare import compare  # it needs openai, which the GPU tests above must do without

    vary = {"model_path": [native, modelopt / "fp8", job.pop("model_path")], "engine": ["fast", "plain"]}
    sweep = partial(avlm.run, **job, vary=vary, inference_name="sweep")
    with monkeypatch.context() as patch:
        stay_quantised(patch.setattr)
        sweep()
        with pytest.raises(RefusedError, match="would compute in FP8 and engine plain can't"):
            compare_engines(spec := make_spec(**job, model_path=modelopt / "fp8"), family_of(spec), "plain")
    folder = job["base_output_dir"] / "sweep"
    infos = [RunInfo.read(folder / cell["name"]) for cell in json.loads((folder / "sweep.json").read_text())["cells"]]
    assert [info.arithmetic for info in infos] == [None, None, "FP8", "dequantised", "FP8 and NVFP4", "dequantised"]
    told = [info.attempts[-1].details.get("arithmetic", "")[:3] for info in infos]
    assert told == ["", "", "FP8", "deq", "FP8", "deq"]
    warned = [any("as the engine is plain" in warning.message for warning in info.warnings) for info in infos]
    assert warned == [info.arithmetic == "dequantised" for info in infos]
    assert len(compare(folder)) == len(infos)
    with pytest.raises(RefusedError, match="was FP8 and NVFP4 and is dequantised"):
        sweep(resume=True)


def in_rank(folder, stays):
    if stays:
        stay_quantised()
    report_to(folder)


@pytest.mark.parametrize("name, stays", [("fp8", True), ("nvfp4", True), ("nvfp4", False)])
def test_a_split_replica_gives_one_ranks_logits(modelopt, job, tmp_path, name, stays):
    logits = []
    for ranks, sizes in {1: {}, 2: {TP: 2, EP if name == "fp8" else ETP: 2}}.items():
        (folder := tmp_path / str(ranks)).mkdir()
        spec = make_spec(**job | {"model_path": modelopt / name, "base_output_dir": folder, "text_only": True}, **sizes)
        with closing(Launcher()) as launcher:
            assert launcher.start(spec, ranks, partial(in_rank, folder, stays)).finish() == [0] * ranks
        logits.append(torch.stack([load_file(file)["logits"] for file in sorted(folder.glob("*-0.safetensors"))]))
    assert distance(*logits).median() < 1e-5


def test_a_split_that_leaves_fp8_no_multiple_of_16_is_refused(modelopt):
    spec = make_spec(model_path=modelopt / "fp8", **{ETP: 8})
    with pytest.raises(RefusedError, match="leaves a rank 8 x 32"):
        family_of(spec).load(spec, find_sources(spec), Placement(torch.device("meta"), torch.bfloat16, Replica(8)))
