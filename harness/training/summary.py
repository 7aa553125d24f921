"""The terminal summary of a training job."""

from harness.training.session import TrainingResult
from policies.navwam.checkpoint import read_config
from policies.training.distributed import is_main_process
from policies.weights import find_checkpoint


def print_summary(result: TrainingResult, init: str | None) -> None:
    """Print the held-out errors of `result`, and the command to run next."""
    directory, name, log, held_out = result
    if not is_main_process():
        return
    for dataset, errors in held_out["after"].items():
        before = held_out["before"].get(dataset, {})
        changes = (f"{k} {before.get(k, float('nan')):.4f} -> {errors[k]:.4f}" for k in errors)
        print(f"Held-out error on {dataset}, before and after: {', '.join(changes)}")
    if name == "scout-senses":
        config = read_config(find_checkpoint(init)) if init else None
        # If `init` is a complete scout, DAgger continues from its denoiser.
        flags = f" --init {init} --model {config.name}" if config and config.targets else ""
        print(f"Now train its denoiser:\n  python -m harness.practise --senses {directory}{flags}")
        return
    agents = {"world": "cosmos_cem", "direct": "direct", "nwm": "nwm_cem"}
    agent = agents.get(name.partition("-")[0], "navwam")
    if log and "success" in log:
        print(f"It reached {log['success']:.0%} of its recent training goals without contact.")
    if log:
        print(f"Trained for {log['step']:,} steps; the loss is {log['loss']:.3f}.", end=" ")
    print(f"Try it with:\n  python -m harness.closed_loop --agent {agent} --checkpoint {directory}")
