"""Decide whether a container keeps NVIDIA's other cards, with only a variable to mask them.

Hiding them is safer, since a job cannot undo it. But some drivers do not work that way.
"""

import re
from typing import Any

from gpuwrap.gpus.device import NVIDIA
from gpuwrap.gpus.grant import GrantedCards, cannot_hide
from gpuwrap.ledger import folder
from gpuwrap.ledger.trials import TrialRecord
from gpuwrap.runtimes.launch import HidingTrial, Launch
from gpuwrap.settings.values import Settings

# From this version, the video libraries open one particular card, whichever they will use.
_FIRST_WITH_VIDEO_FAULT = 570


def settle(
    launch: Launch[Any], grant: GrantedCards, settings: Settings
) -> tuple[GrantedCards, list[str]]:
    """The grant as the launch must be rewritten for it, and the launch's warnings."""
    notes = []
    makes_container = not (launch.on_host or launch.joins)
    if makes_container and settings.mask:
        grant = grant.with_mask()
    if (
        makes_container
        and not grant.is_masked
        and (cause := _why_not_hidden(launch, grant, settings))
    ):
        grant = grant._replace(is_masked=True)
        notes.append(f"{cause}, so only a variable masks the other GPUs")
    return grant, [*notes, *launch.warnings(grant, settings.cdi)]


def breaks_video(grant: GrantedCards) -> bool:
    """Whether NVENC and NVDEC may fail in a container that has only these cards."""
    major = grant.driver.partition(".")[0]
    is_affected = major.isdecimal() and int(major) >= _FIRST_WITH_VIDEO_FAULT
    own = {card.parent or card.uuid for card in grant.cards}
    return is_affected and any((card.parent or card.uuid) not in own for card in grant.others)


def record_of(trial: HidingTrial, grant: GrantedCards, settings: Settings) -> TrialRecord:
    # With no other card for NVML to stumble on, a trial shows nothing about a node that has some.
    driver = grant.driver if grant.others else f"{grant.driver}, with no other GPU"
    return TrialRecord(folder.locate(settings.environment), trial.program, driver)


def _why_not_hidden(launch: Launch[Any], grant: GrantedCards, settings: Settings) -> str:
    if grant.vendor != NVIDIA or cannot_hide(grant.cards):
        return ""
    if breaks_video(grant) and "video" in re.findall(r"\w+", launch.capabilities()):
        return f"the `video` capability needs every GPU attached on driver {grant.driver}"
    if not (trial := launch.hiding_trial(grant)):
        return ""
    record = record_of(trial, grant, settings)
    if (fault := record.load()) is None:
        fault = trial.run()
        record.save(fault)
    return fault and f"hiding GPUs has not worked here: {fault}"
