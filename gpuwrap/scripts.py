"""Find the script that a command runs, which tells jobs apart better than `python` does.

Other users can read a job's name, and any argument may be a secret. So the only word that is
taken is a script's or a module's name, in the place where its interpreter expects one.
"""

import os
import re

_SCRIPT = r"[\w.+-]{1,100}\.(py|sh|bash|[rR]|jl|pl|rb|lua|m?js)"
_SHELLS = "(ba|da|k|z)?sh"
_INTERPRETERS = f"{_SHELLS}|(i?python|pypy)[0-9.]*|Rscript|julia|perl|ruby|lua|node"
# These run the rest of their line, after options of their own.
_LAUNCHERS = """
    accelerate conda deepspeed env exec mamba micromamba mpiexec mpirun nice nohup numactl pixi
    poetry srun stdbuf taskset time timeout torchrun uv
"""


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
        return _of_interpreter(rest, is_shell=bool(re.fullmatch(_SHELLS, program)))
    if program in _LAUNCHERS.split():
        for at, word in enumerate(rest):
            if "=" not in word and re.fullmatch(
                f"{_INTERPRETERS}|{_SCRIPT}", os.path.basename(word)
            ):
                return name(rest[at:])
    return ""


def _of_interpreter(words: list[str], *, is_shell: bool) -> str:
    while words and re.fullmatch("-[a-zA-Z]+|--[a-z-]+", option := words[0]):
        words = words[1:]
        following = words[0] if words else ""
        if is_shell and re.fullmatch("-[a-z]*c[a-z]*", option):
            commands = re.split(r"&&|\|\||[;|\n]", following[:1000])
            return next(filter(None, (name(each.split()) for each in commands)), "")
        if not is_shell and re.fullmatch("-[a-zA-Z]*m", option):
            is_launcher = following.startswith("torch.distributed.")
            module = following if re.fullmatch(r"[\w.]{1,100}", following) else ""
            return name(["torchrun", *words[1:]]) if is_launcher else module
        if not is_shell and re.fullmatch("-[a-zA-Z]*[cepE]|--eval", option):  # Code follows.
            return ""
    file = os.path.basename(words[0]) if words else ""
    return file if re.fullmatch(_SCRIPT, file) or (file and os.path.isfile(words[0])) else ""
