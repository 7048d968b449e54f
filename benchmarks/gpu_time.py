"""Where the GPU's time goes, and for how much of it the GPU has work."""

from collections import Counter

import torch


def recorder():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])


def show(name, recording, clips, kernels=28):
    """From the first clip's first kernel on. Streams overlap, so the kernels' times may add up to more."""
    events = [  # the profiler's own table would take a minute
        (event.start_ns(), event.end_ns(), event.name())
        for event in recording.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
    ]
    first = min(start for start, _, kernel in events if kernel == "_resample")
    busy, reached, times, calls = 0, first, Counter[str](), Counter[str]()
    for start, end, kernel in sorted(event for event in events if event[0] >= first):
        busy += max(0, end - max(start, reached))
        reached = max(reached, end)
        times[kernel] += end - start
        calls[kernel] += 1
    scale, whole = 1e6 * clips, reached - first
    print(f"{name}: a clip keeps the GPU busy for {busy / scale:.1f} of {whole / scale:.1f} ms ({busy / whole:.1%})")
    for kernel, time in times.most_common(kernels):
        print(f"  {time / scale:6.2f} ms {calls[kernel] / clips:6.1f} calls  {kernel[:110]}")
