"""What macOS's sysctl, pmset and caffeinate print on the simulated Mac."""

from pathlib import PurePath

PAGE_BYTES = 16_384


def translate(state, command):
    """Return a command that does here what `command` does on a Mac. Others are returned unchanged."""
    if not isinstance(command, list | tuple):
        return command
    program, arguments = PurePath(command[0]).name, command[1:]
    if program == "sysctl":
        return _sysctl(state, arguments)
    if program == "pmset":
        return _pmset(state, arguments)
    if program == "caffeinate":
        state.log("caffeinate", arguments=[str(argument) for argument in arguments])
        return _printing([])
    return command


def _printing(lines, status=0):
    text = "".join(f"{line}\n" for line in lines)
    return ["/bin/sh", "-c", f'printf %s "$1"; exit {status}', "sh", text]


def _sysctl(state, arguments):
    machine, swap_mib = state.machine, state.swap_bytes() / 2**20
    values = {
        "machdep.cpu.brand_string": f"Simulated Apple {machine.chip}",
        "hw.memsize": machine.memory,
        "hw.pagesize": PAGE_BYTES,
        "hw.ncpu": machine.cores,
        "iogpu.wired_limit_mb": 0,  # the user has not changed Metal's share
        "vm.swapusage": f"total = {swap_mib:.2f}M  used = {swap_mib:.2f}M  free = 0.00M  (encrypted)",
    }
    names = [argument for argument in arguments if not argument.startswith("-")]
    known = [name for name in names if name in values]
    lines = [values[name] if "-n" in arguments else f"{name}: {values[name]}" for name in known]
    return _printing(lines, status=0 if known == names else 1)


def _pmset(state, arguments):
    if "batt" in arguments or "ps" in arguments:
        source = "Battery Power" if state.machine.on_battery else "AC Power"
        return _printing([f"Now drawing from '{source}'"])
    return _printing(["System-wide power settings:", "Currently in use:", " sleep 1", " lowpowermode 0"])
