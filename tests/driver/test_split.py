"""One model split over ranks, against the same model on one rank."""

import json
import os
import re
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import avlm
from avlm.config.parallelism import Split, choose_split, replica_size
from avlm.config.resolve import CHECKOUT_ROOT
from avlm.engine.kernels import twins
from avlm.engine.packed.runner import PackedRunner
from avlm.errors import RefusedError
from avlm.families import switch
from avlm.runs.status import read_status
from tests.checkpoints.helpers import low_rank, save_adapter
from tests.driver.conftest import write_job
from tests.driver.test_ranks import journal_lines, slow_down, wait_for_rows
from tests.support import tiny_omni
from tests.support.forked_ranks import Launcher
from tests.support.inputs import make_spec, read_rows

TP, EP, ETP = "tensor_model_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size"
SPREAD = {"fsdp_sharding_strategy": "optim_grads_params"}
NEW_TOKENS = 6  # enough to write a recurrent state and read it again


def report_to(folder):
    """In a rank: saves each step's logits, and how many bytes of weights the rank holds and read."""
    start, fill, read = PackedRunner.__init__, switch.fill, os.preadv
    steps, bytes_read = {}, []

    def observe(key, logits):
        index, _ = key
        steps[index] = steps.get(index, -1) + 1
        save_file({"logits": logits.float().cpu().clone()}, folder / f"{index}-{steps[index]}.safetensors")

    def count_read(*arguments):
        bytes_read.append(size := read(*arguments))
        return size

    def count_held(copies):
        os.preadv = count_read
        fill(copies)
        held = sum(copy.target.nbytes for copy in copies)
        (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps([held, sum(bytes_read)]))

    PackedRunner.__init__ = lambda *arguments: start(*arguments[:-1], observer=observe)
    switch.fill = count_held


def run(job, folder, ranks, nodes=1, **changes):
    """The logits by row and step, and each rank's bytes held and read."""
    folder.mkdir()
    spec = make_spec(**job | {"base_output_dir": folder, "max_new_tokens": NEW_TOKENS} | changes)
    with closing(Launcher()) as launcher:
        assert launcher.start(spec, ranks, partial(report_to, folder), nodes).finish() == [0] * ranks
    records = read_rows(spec.run_dir / "predictions.jsonl")
    steps = [f"{record['index']}-{step}" for record in records for step in range(record["generated_tokens"])]
    assert len(steps) >= 3 * len(records)
    logits = {step: load_file(folder / f"{step}.safetensors")["logits"] for step in steps}
    return logits, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A model with biases and more ranks' worth of heads than it has KV heads, and its logits on one rank."""
    folder = tmp_path_factory.mktemp("whole")
    model = tiny_omni.make_model(num_attention_heads=8, use_bias=True, mlp_bias=True)
    job = write_job(folder, tiny_omni.save_native(folder / "model", model)) | {"max_inference_samples": 7}
    return job, model, run(job, folder / "run", ranks=1)[0]


def expected_bytes(model, split, whole_rows=False):
    total = 0
    for name, tensor in model.state_dict().items():
        if whole_rows and name.startswith("language_model.") and re.search(r"(out|\.o|down)_proj(\.weight)?$", name):
            total += tensor.nbytes // (split.ep if ".experts." in name else 1)
            continue
        is_layer = name.startswith(("language_model.model.layers.", "language_model.model.norm_f"))
        is_output_bias = name.endswith(("out_proj.bias", "down_proj.bias"))
        if not is_layer:
            total += tensor.nbytes * (split.rank == 0)
        elif ".experts." in name:
            total += tensor.nbytes // (split.ep * split.etp)
        elif ".mixer." in name and ".gate." not in name and not is_output_bias:
            total += tensor.nbytes // (min(2, split.tp) if "k_proj" in name or "v_proj" in name else split.tp)
        else:
            total += tensor.nbytes
    return total


@pytest.mark.parametrize(
    "changes, sizes",
    [
        ({TP: 2}, (2, 1, 1)),
        ({EP: 2}, (1, 2, 1)),
        ({ETP: 2}, (1, 1, 2)),
        ({TP: 2, EP: 2}, (2, 2, 1)),
        ({TP: 2, EP: 2, ETP: 2, "nodes": 2}, (2, 2, 2)),
        (SPREAD, (4, 2, 2)),
    ],
    ids=str,
)
def test_logits_equal_one_ranks_and_each_rank_holds_only_its_share(whole, tmp_path, changes, sizes):
    job, model, expected = whole
    logits, ranks = run(job, tmp_path / "run", Split(*sizes).size, **changes)

    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert len(ranks) == Split(*sizes).size
    for rank, (held, read) in enumerate(ranks):
        assert held == expected_bytes(model, Split(*sizes, rank))
        assert held <= read <= expected_bytes(model, Split(*sizes, rank), whole_rows=True)


def fail_in_a_layer(rank):
    def fail(*_):
        raise torch.OutOfMemoryError("full")

    if os.environ["RANK"] == str(rank):
        twins.mix_experts = fail


@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_inside_a_split_layer_is_a_crash_and_not_a_hang(job, rank):
    with closing(Launcher()) as launcher:
        assert launcher.start(make_spec(**job, **{EP: 2}), 2, partial(fail_in_a_layer, rank)).finish()[rank] == 1


def test_a_reproducible_run_does_not_resume_under_another_split(job):
    job |= {**SPREAD, "reproducible": True, "resume": True, "max_inference_samples": 1}
    with closing(Launcher()) as launcher:
        assert launcher.start(make_spec(**job), 2).finish() == [0, 0]
    with pytest.raises(RefusedError, match="ranks a replica was 2 and is 1"):
        avlm.run(**job)


def test_latent_experts_and_an_hf_adapter(job, tmp_path):
    model = tiny_omni.make_model(moe_latent_size=12, mlp_bias=True)
    modules = {name.removesuffix(".weight"): weight for name, weight in model.named_parameters() if "mixer" in name}
    factors = {name: low_rank(weight.shape) for name, weight in modules.items() if weight.ndim == 2}
    job |= {"model_path": tiny_omni.save_native(tmp_path / "model", model), "max_inference_samples": 2}
    job["adapter_path"] = save_adapter(tmp_path / "adapter", factors)
    split = run(job, tmp_path / "split", 2, **{TP: 2, EP: 2})[0]
    torch.testing.assert_close(split, run(job, tmp_path / "whole", 1)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "base, adapter",
    [
        ("b05_fsdp_base_tp2ep2etp1_dp2", "b08_dist_loraexp_tp1ep2etp1"),
        ("b08_dist_base_tp2ep1etp2", "b05_fsdp_lora_tp2ep2etp1"),
    ],
)
def test_megatron_checkpoints_and_adapters(job, tmp_path, tiny, base, adapter):
    job |= {"model_name": "nemotron_omni_mbridge", "hf_model_path": tiny / "config-only", "max_inference_samples": 2}
    job |= {"model_path": tiny / "megatron" / base, "adapter_path": tiny / "megatron" / adapter}
    job |= {"vision_projector_activation": "relu2"}  # files from Bridge 0.5 don't say
    split = run(job, tmp_path / "split", 2, **{TP: 2, ETP: 2})[0]
    torch.testing.assert_close(split, run(job, tmp_path / "whole", 1)[0], atol=1e-4, rtol=0)


def test_two_ranks_sharing_a_gpu_agree_with_one_in_bf16(gpu, whole, tmp_path):
    job, _, exact = whole
    first_steps = [step for step in exact if step.endswith("-0")]  # later ones follow each run's own tokens
    runs = [run(job, tmp_path / str(n), n, device="cuda:0", **{TP: n, EP: n})[0] for n in (1, 2)]
    one, two, reference = (torch.stack([logits[step] for step in first_steps]) for logits in (*runs, exact))
    distances = [float(((logits - reference).norm(dim=1) / reference.norm(dim=1)).median()) for logits in (one, two)]
    print(f"median distance from float32: one rank {distances[0]:.4f}, two ranks {distances[1]:.4f}")
    assert distances[1] < min(0.05, 2 * distances[0])


def test_two_replicas_of_two_ranks_stop_survive_a_kill_and_finish(job, tmp_path):
    spec = make_spec(**job, **{TP: 2, EP: 2}, resume=True, batch_size=1)
    with closing(Launcher()) as launcher:
        alone = make_spec(**job, inference_name="alone")
        assert launcher.start(alone, 1).finish() == [0]

        launcher.start(spec, 4, partial(slow_down, 0.1), AVLM_STOP_FILE=tmp_path / "stop")
        wait_for_rows(launcher, spec.run_dir, 1)
        (tmp_path / "stop").touch()
        assert launcher.finish() == [4] * 4

        launcher.start(spec, 4, partial(slow_down, 0.1))
        wait_for_rows(launcher, spec.run_dir, len(journal_lines(spec.run_dir)) + 1)
        launcher.processes[3].kill()
        launcher.finish()
        assert read_status(spec.run_dir).left > 0

        assert launcher.start(spec, 4).finish() == [0] * 4
    assert sorted(journal_lines(spec.run_dir)) == sorted(journal_lines(alone.run_dir))


def test_a_replica_divides_a_node_or_is_made_of_whole_nodes():
    def size(nodes, **sizes):
        return replica_size(make_spec(**sizes).execution, 8, nodes)

    assert [size(4, **{EP: 4}), size(4, **{EP: 16}), size(4, **{TP: 2, EP: 16, ETP: 2})] == [4, 16, 32]
    assert [size(4, **SPREAD), size(4, **SPREAD, **{EP: 2}), size(4, **SPREAD, **{EP: 16})] == [8, 8, 16]
    for nodes in (1, 3):
        with pytest.raises(RefusedError, match=f"needs 2 nodes and the job has {nodes}. .* num_nodes a multiple of 2"):
            size(nodes, **{EP: 16})
    with pytest.raises(RefusedError, match="a multiple of 8 to span whole nodes"):
        size(3, **{EP: 12})


def test_sizes_that_do_not_divide_are_refused_with_those_that_do():
    text = json.loads((CHECKOUT_ROOT / "benchmarks/omni-full-config.json").read_text())["text_config"]
    config = type("Config", (), text)
    assert choose_split(make_spec(**SPREAD).execution, config, 8, 3) == Split(8, 8, 1, 3)
    assert choose_split(make_spec(**SPREAD, **{TP: 2, ETP: 2}).execution, config, 8, 0) == Split(2, 4, 2)
    with pytest.raises(RefusedError, match=r"a node has 8\. Use a multiple of 3 ranks, .* from 1, 2, 4, 8, or"):
        replica_size(make_spec(**{EP: 3}).execution, 8)
    with pytest.raises(RefusedError, match=r"tensor_model_parallel_size 16 .* it takes 1, 2, 4, 8$"):
        choose_split(make_spec(**{TP: 16}).execution, config, 16, 0)
    with pytest.raises(RefusedError, match="over 6 ranks; it can over 1, 2, 4, 8"):
        choose_split(make_spec(**SPREAD).execution, config, 6, 0)
