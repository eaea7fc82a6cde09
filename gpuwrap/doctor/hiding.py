"""Whether containers work on this machine when the cards outside their grant are hidden."""

from collections.abc import Iterator

from gpuwrap import runtimes
from gpuwrap.finding import Finding, ok, warning
from gpuwrap.gpus.grant import GrantedCards, cannot_hide
from gpuwrap.launch import masking
from gpuwrap.settings.values import Settings


def video(grant: GrantedCards, settings: Settings) -> Iterator[Finding]:
    """`grant` has one of NVIDIA's cards, as a launch would get it."""
    if cannot_hide(grant.cards) or not grant.others:
        return
    if settings.mask:
        yield ok("the mask setting is on, so containers have every GPU, and a variable masks some")
    elif masking.breaks_video(grant):
        yield warning(
            f"on driver {grant.driver}, video encoding and decoding (NVENC, NVDEC) can fail in a"
            " container from which other GPUs are hidden",
            "Give such a job --mask, unless its line names the `video` capability."
            " CUDA is not affected.",
        )


def trial(
    runtime: str, grant: GrantedCards, settings: Settings, *, again: bool
) -> Iterator[Finding]:
    """Show the result of the runtime's trial, if it has one. `again` makes the trial now."""
    command = runtimes.read([runtime, "run", "IMAGE"], settings.environment)
    if not (found := command.runtime.launch(command).hiding_trial(grant)):
        return
    record = masking.record_of(found, grant, settings)
    if again:
        fault: str | None = found.run()
        record.save(fault or "")
    else:
        fault = record.load()
    if fault is None:
        yield ok(f"hiding GPUs is yet to be tried on driver {grant.driver}, by the first launch")
    elif fault:
        yield warning(
            f"hiding GPUs has not worked on driver {grant.driver}: {fault}",
            "Launches mask the other GPUs instead; with --mask, they do not say so each time."
            f" To try again: gpuwrap doctor {runtime} --launch --image IMAGE",
        )
    else:
        yield ok(f"hiding GPUs works on driver {grant.driver}: NVML lists just the granted")
