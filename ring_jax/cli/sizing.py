"""The results of `bench` and `plan`, as text."""

from typing import Any

from ring_jax.parallel.chips import GIB

_LATER_ROWS = {"sampling": "Sampling", "addressed_cpt": "Addressed CPT"}


def bench_lines(measured: dict[str, Any]) -> list[str]:
    """Of as much as has been measured."""

    def row(name: str, one: dict[str, Any]) -> str:
        batch = f"{one['rows']} rows of {one['length']}" if "rows" in one else f"batch {one['batch']}"
        mfu = f", {one['mfu']:.0%} of the maker's rate" if one["mfu"] else ""
        rates = "{tokens_per_second:>10,.0f} tokens/s, {utilisation:.0%} utilisation".format(**one)
        return f"{name:<14}{rates}{mfu} ({batch}; the first step took {one['first_step_seconds']:.0f} s)"

    return [
        f"{measured['base']} on {measured['hardware']}",
        f"Large matrix products run at {measured['matmul_flops'] / 1e12:.2f} TFLOP/s. Utilisation is a share of that.",
        *(row(name.upper(), stage) for name, stage in measured["stages"].items()),
        *(row(name, measured[key]) for key, name in _LATER_ROWS.items() if key in measured),
    ]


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

    title = f"{planned['base']} on {planned.get('tpu') or planned['gpu']}"
    if "stages" not in planned:
        return "\n".join([title, *capacity_lines(planned["capacity"])])
    mesh = {axis: size for axis, size in planned["mesh"].items() if size > 1}
    lines = [
        f"{title}: {planned['devices']} device(s) of {gib(planned['memory_bytes'])}, on {planned['hosts']} host(s)",
        f"MESH = {mesh}, Hardware.device_tokens = {planned['device_tokens']}, Hardware.remat = {planned['remat']}",
        f"A device holds {gib(planned['model_bytes'])} of weights, {gib(planned['expert_bytes'])} of them experts.\n",
        f"{'':<9}{'batch':>14}{'microbatches':>14}{'peak memory':>14}{'TFLOP a step':>14}{'collectives':>14}",
    ]
    for name, stage in planned["stages"].items():
        cells = (
            ("{questions} questions" if "questions" in stage else "{rows} x {length}").format(**stage),
            stage["microbatches"],
            gib(stage["peak_bytes"]),
            f"{stage['flops'] / 1e12:,.2f}",
            gib(stage["collective_bytes"]),
        )
        lines.append(f"{name:<9}" + "".join(f"{cell:>14}" for cell in cells) + ("" if stage["fits"] else "  too large"))
    lines.append("\nMemory and collectives are for one device. A step of sampling is one token.")
    if not planned["estimated"]:
        lines.append("They are the compiler's figures.")
    else:
        exact = " For the compiler's figures, install it: pip install '.[tpu]'" if "tpu" in planned else ""
        lines.append(f"They are ESTIMATES, counted from the model's shape. Nothing was compiled.{exact}")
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
    else:
        hours = planned["cpt_hours_per_billion_tokens"]
        lines.append(f"\nCPT takes an estimated {hours:,.2f} hours for each billion tokens that it trains on.")
        lines.append("Give --corpus for the steps and hours of a whole job.")
    advice = "Use more devices, or lower Experts.layer_share, a stage's length or Hardware.decode_batch."
    basis = "By this estimate, it" if planned["estimated"] else "It"
    return "\n".join([*lines, f"\n{basis} fits." if planned["fits"] else f"\n{basis} does not fit. {advice}"])
