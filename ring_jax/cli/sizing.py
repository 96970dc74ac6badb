"""The results of `bench` and `plan`, as text."""

from typing import Any

from ring_jax.platform.tpus import GIB


def bench_text(measured: dict[str, Any]) -> str:
    lines = [
        f"{measured['base']} on {measured['hardware']}",
        f"Large matrix products run at {measured['matmul_flops'] / 1e12:.2f} TFLOP/s. Utilisation is a share of that.",
    ]
    for name, stage in measured["stages"].items():
        lines.append(
            f"{name.upper():<9}{stage['tokens_per_second']:>10,.0f} tokens/s, {stage['utilisation']:.0%} utilisation "
            f"({stage['rows']} rows of {stage['length']})"
        )
    sampling = measured["sampling"]
    rates = "{tokens_per_second:>10,.0f} tokens/s, {utilisation:.0%} utilisation (batch {batch})".format(**sampling)
    return "\n".join([*lines, f"Sampling {rates}"])


def capacity_lines(capacity: dict[str, int]) -> list[str]:
    return [
        "{units:,} units, of {tokens:,} tokens in all, need:".format(**capacity),
        "  {experts:,} Knowledge Expert(s), with {expert_parameters:,} parameters".format(**capacity),
        "  {address_parameters:,} parameters of addresses, and {finder_parameters:,} of the finder".format(**capacity),
        "  at least {least_chips:,} of these chips to train on, as an estimate".format(**capacity),
    ]


def plan_text(planned: dict[str, Any]) -> str:
    def gib(size: int | None) -> str:
        return "?" if size is None else f"{size / GIB:,.2f} GiB"

    if "stages" not in planned:
        return "\n".join([f"{planned['base']} on {planned['tpu']}", *capacity_lines(planned["capacity"])])
    mesh = {axis: size for axis, size in planned["mesh"].items() if size > 1}
    lines = [
        f"{planned['base']} on {planned['tpu']}: {planned['devices']} device(s) of {gib(planned['memory_bytes'])}, "
        f"on {planned['hosts']} host(s)",
        f"MESH = {mesh}, Hardware.device_tokens = {planned['device_tokens']}",
        f"A device holds {gib(planned['model_bytes'])} of weights, {gib(planned['expert_bytes'])} of them experts.\n",
        f"{'':<9}{'batch':>14}{'microbatches':>14}{'peak memory':>14}{'TFLOP a step':>14}{'collectives':>14}",
    ]
    for name, stage in planned["stages"].items():
        cells = (
            f"{stage['rows']} x {stage['length']}",
            stage["microbatches"],
            gib(stage["peak_bytes"]),
            f"{stage['flops'] / 1e12:,.2f}",
            gib(stage["collective_bytes"]),
        )
        lines.append(f"{name:<9}" + "".join(f"{cell:>14}" for cell in cells) + "  too large" * (not stage["fits"]))
    lines.append("\nMemory and collectives are for one device, from the compiler. A step of sampling is one token.")
    lines += ["", *capacity_lines(planned["capacity"])] if "capacity" in planned else []
    if estimates := planned.get("estimates"):
        lines += [
            "\nEstimates, not measurements:",
            "  steps: " + ", ".join(f"{name} {steps:,}" for name, steps in estimates["steps"].items()),
            "  hours: " + ", ".join(f"{name} {hours:,.2f}" for name, hours in estimates["hours"].items()),
            f"  cores for making batches: {estimates['input_cores']} a host (above 1, set Hardware.input_workers)",
            f"  disk: {gib(estimates['disk_bytes'])} for the run, {gib(estimates['host_disk_bytes'])} on each host",
            f"  memory on each host: {gib(estimates['host_memory_bytes'])}",
        ]
    advice = "Use a larger slice, or lower Experts.layer_share, a stage's length or Hardware.decode_batch."
    return "\n".join([*lines, "\nIt fits." if planned["fits"] else f"\nIt does not fit. {advice}"])
