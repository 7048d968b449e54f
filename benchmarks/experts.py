"""One layer of routed experts at the real widths, routing included: avlm's kernels, torch's grouped product and vLLM's.

python benchmarks/experts.py 256 1024 3072 8192 16384

It needs only torch and Triton, so a Python that has vLLM can run it. Without vLLM, that column is left out.
"""

import argparse
import json
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import torch

from avlm.engine.kernels import kernels_for
from avlm.engine.kernels.arguments import ExpertWeights, Matrices

CONFIG = json.loads((Path(__file__).parent / "omni-full-config.json").read_text())["text_config"]
TOY_CONFIG = CONFIG | {"n_routed_experts": 8, "hidden_size": 32, "moe_intermediate_size": 16}
REPEATS = 20


def random_weights(config, device):
    experts, hidden, inner = (config[key] for key in ("n_routed_experts", "hidden_size", "moe_intermediate_size"))
    up, down = (
        Matrices(torch.empty(experts, outputs, inputs, dtype=torch.bfloat16, device=device).normal_(std=inputs**-0.5))
        for outputs, inputs in ((inner, hidden), (hidden, inner))
    )
    bias = torch.zeros(experts, device=device)
    return ExpertWeights(up, down, bias, config["num_experts_per_tok"], True, config["routed_scaling_factor"])


def with_torch(x, logits, weights):
    scores = logits.sigmoid()
    chosen = (scores + weights.choice_bias).topk(weights.top_k, dim=1, sorted=False).indices
    shares = scores.gather(1, chosen)
    shares *= weights.scale / shares.sum(dim=1, keepdim=True)
    experts, order = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(logits.shape[1], device=x.device), right=True, out_int32=True)
    inner = torch._grouped_mm(x[order // weights.top_k], weights.up.values.mT, ends).relu_().square_()
    outputs = torch._grouped_mm(inner, weights.down.values.mT, ends)[order.argsort()]
    return (shares.to(x.dtype)[:, None] @ outputs.view(len(x), weights.top_k, -1))[:, 0]


def load_vllm(folder):
    from vllm._custom_ops import grouped_topk
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
    from vllm_stand_in import use_tuned_experts

    use_tuned_experts(folder)

    def with_vllm(x, logits, weights):
        sigmoid = 1
        shares, chosen = grouped_topk(logits, 1, 1, weights.top_k, True, weights.scale, weights.choice_bias, sigmoid)
        return fused_experts(x, weights.up.values, weights.down.values, shares, chosen, MoEActivation.RELU2_NO_MUL)

    return with_vllm


def milliseconds(call, device):
    """On a GPU it replays a graph, so that the host's time to launch kernels counts for no one."""
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        call = graph.replay
    wait = torch.get_device_module(device).synchronize
    call()
    wait()
    started = time.perf_counter()
    for _ in range(REPEATS):
        call()
    wait()
    return 1000 * (time.perf_counter() - started) / REPEATS


def compare(ways, weights, tokens):
    """Each way's time, with the TFLOP/s that it stands for."""
    (experts, inner, hidden), device = weights.up.values.shape, weights.choice_bias.device
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device)
    logits = torch.randn(tokens, experts, device=device)
    expected, operations = with_torch(x, logits, weights).float(), 4 * tokens * weights.top_k * inner * hidden
    for name, way in ways.items():
        if not (distance := (way(x, logits, weights) - expected).norm() / expected.norm()) < 0.03:
            print(f"{name} differs from torch by {distance:.1%} at {tokens} tokens", file=sys.stderr)
        took = milliseconds(partial(way, x, logits, weights), device)
        yield f"{took:.3f} ({operations / took / 1e9:3.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", nargs="*", type=int, default=[256, 1024, 3072, 8192, 16384])
    parser.add_argument("--toy", action="store_true", help="tiny experts, to try this on a CPU")
    arguments = parser.parse_args()
    if not arguments.toy and not torch.cuda.is_available():
        parser.error("the full-size experts need a GPU; --toy doesn't")
    device = torch.device("cpu" if arguments.toy else "cuda")
    weights = random_weights(TOY_CONFIG if arguments.toy else CONFIG, device)

    with tempfile.TemporaryDirectory() as folder:
        ways = {"avlm": kernels_for(device).mix_experts, "torch": with_torch}
        if not arguments.toy and find_spec("vllm"):
            ways["vLLM"] = load_vllm(Path(folder))
        print(f"{'CPU' if arguments.toy else torch.cuda.get_device_name()}, torch {torch.__version__}: ms (TFLOP/s)")
        print("tokens", *(f"{name:>14}" for name in ways))
        for tokens in arguments.tokens:
            print(f"{tokens:6}", *(f"{cell:>14}" for cell in compare(ways, weights, tokens)), flush=True)


if __name__ == "__main__":
    main()
