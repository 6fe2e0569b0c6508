"""Whether this machine has the instruction sets that a compiled model may use."""

from schedules.machine import ARCHITECTURE, cpu_features

# A manifest holds LLVM's names of CPU features, but one in format 1 may hold Linux's.
_LLVM_NAMES = {
    "abm": "lzcnt",
    "bmi1": "bmi",
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "asimddp": "dotprod",
    "asimdhp": "fullfp16",
    "atomics": "lse",
}


def refuse_unless_able(architecture: str, features: tuple[str, ...]) -> None:
    if architecture != ARCHITECTURE:
        raise RuntimeError(f"the model is for {architecture}, but this is {ARCHITECTURE}")
    missing = [x for x in features if _LLVM_NAMES.get(x, x.replace("_", "")) not in cpu_features()]
    if missing:
        advice = "compile it here, or for an older CPU"
        raise RuntimeError(
            f"the model needs CPU features this one lacks ({', '.join(missing)}); {advice}"
        )
