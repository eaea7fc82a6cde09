"""Find the script that a command runs, which tells jobs apart better than `python` does.

Other users can read a job's name, and any argument may be a secret. So the only word that is
taken is a script's or a module's name, in the place where its interpreter expects one.
"""

import os
import re

_SCRIPT = r"[\w.+-]{1,100}\.(py|sh|bash|[rR]|jl|pl|rb|lua|m?js)"
_SHELLS = "(ba|da|k|z)?sh"
_INTERPRETERS = f"{_SHELLS}|(i?python|pypy)[0-9.]*|Rscript|julia|perl|ruby|lua|node"
# After options of their own, the first three run a script, and the others the rest of their line.
_LAUNCHERS = "accelerate|deepspeed|torchrun"
_CONDAS = "conda|mamba|micromamba"
_WRAPPERS = (
    f"{_CONDAS}|env|exec|mpiexec|mpirun|nice|nohup|numactl|pixi|poetry|srun|stdbuf|taskset|time"
    "|timeout|uv"
)


def name(words: list[str]) -> str:
    """Empty if the command runs no script that can be told."""
    while words and re.match(r"\w+=", words[0]):
        words = words[1:]
    if not words:
        return ""
    program, rest = os.path.basename(words[0]), words[1:100]
    if re.fullmatch(_SCRIPT, program):
        return program
    if re.fullmatch(_INTERPRETERS, program):
        return _of_interpreter(program, rest)
    if re.fullmatch(_LAUNCHERS, program):
        return _of_launcher(rest)
    if re.fullmatch(_WRAPPERS, program):
        return _of_wrapper(program, rest)
    return program if re.fullmatch(r"\./[\w./+-]{1,100}", words[0]) else ""


def _of_launcher(words: list[str]) -> str:
    for word in words:
        if re.fullmatch("-m|--module|--no.python", word):  # It runs no script.
            break
        if "=" not in word and word.endswith(".py"):
            return name([word])
    return ""


def _of_wrapper(program: str, words: list[str]) -> str:
    """The first word that may be the command ends the search, since its arguments follow."""
    while words and re.match(r"-|[0-9][\w.,:-]*$|run$", word := words[0]):
        has_value = re.fullmatch(_CONDAS, program) and word in ("-n", "--name", "-p", "--prefix")
        words = words[2 if has_value else 1 :]
    return name(words)


def _of_interpreter(program: str, words: list[str]) -> str:
    is_shell = re.fullmatch(_SHELLS, program)
    with_value = "-[a-z]*[oO]" if is_shell else "-[WX]" if "py" in program else ""
    while words and re.fullmatch("-[a-zA-Z]+|--[a-z-]+", option := words[0]):
        words = words[1:]
        following = words[0] if words else ""
        if is_shell and re.fullmatch("-[a-z]*c[a-z]*", option):
            commands = re.split(r"&&|\|\||[;|\n]", following[:1000])
            return next(filter(None, (name(each.split()) for each in commands)), "")
        if not is_shell and re.fullmatch("-[a-zA-Z]*m", option):
            is_launcher = following.startswith("torch.distributed.")
            module = following if re.fullmatch(r"[\w.]{1,100}", following) else ""
            return _of_launcher(words[1:]) if is_launcher else module
        if not is_shell and re.fullmatch("-[a-zA-Z]*[cepE]|--eval", option):  # Code follows.
            return ""
        words = words[1:] if re.fullmatch(with_value, option) else words
    file = os.path.basename(words[0]) if words else ""
    return file if re.fullmatch(_SCRIPT, file) or (file and os.path.isfile(words[0])) else ""
