"""A dry run shows no value that it passes on from the caller."""

import pytest

SECRETS = {"HF_TOKEN": "hf_secret", "NCCL_KEY": "nccl_secret"}


@pytest.mark.parametrize("options", [[], ["--env=A=1"]])
def test_a_dry_run_prints_only_the_names_and_can_still_be_run(machine, runtime, options):
    words = *runtime.launch(*options), "sh", "-c", "echo $HF_TOKEN $NCCL_KEY"
    dry = machine.run("--dry-run", "--pass-env=HF_TOKEN", *words, env=SECRETS)
    assert "HF_TOKEN" in dry.stdout and "_secret" not in dry.stdout + dry.stderr
    pasted = machine.command(["sh", "-c", dry.stdout], env=SECRETS)
    assert pasted.stdout == "hf_secret nccl_secret\n", pasted.stderr
