"""avlm check --against megatron"""

import weakref

from avlm.families import switch
from tests.megatron.runs import DEVICE, check_against, with_bridge


def check_against_megatron(options, spoil_the_reader):
    """The exit status, what was printed, and how many of Megatron's weights lived on when the fast engine loaded."""
    from avlm.families.omni.bridge import model

    build, fill, weights, alive = model.build_model, switch.fill, [], []

    def build_and_note(*arguments):
        built = build(*arguments)
        weights.extend(map(weakref.ref, built.parameters()))
        return built

    def note_and_fill(copies):
        alive.extend(weight() is not None for weight in weights)
        fill(copies)
        if spoil_the_reader:
            gate, *_ = (copy.target[:48] for copy in copies if copy.target.shape == (136, 32))  # Mamba's in_proj
            gate.copy_(gate.roll(24, 0))

    model.build_model, switch.fill = build_and_note, note_and_fill
    return *check_against("megatron", options), alive


def test_the_engines_agree_until_the_direct_reader_misplaces_rows(new_run):
    run = new_run("check", "b08_fsdp_base_tp2ep1etp1", "b08_dist_loraall_tp2ep2etp1")
    options = run.options(device=DEVICE, reproducible=True)  # which only the fast engine takes
    status, printed, alive = with_bridge("test_check.check_against_megatron", options, False)
    print(printed)
    assert (status, "the engines agree" in printed) == (0, True)
    assert alive and not any(alive)

    status, printed, _ = with_bridge("test_check.check_against_megatron", options, True)
    assert (status, "the engines disagree; use engine: megatron" in printed) == (2, True)
