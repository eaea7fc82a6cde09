"""Rewrite a launch for its grant. Most of a pipeline's tasks need no more of `launch.run`."""

from typing import Any

from gpuwrap.console import Console
from gpuwrap.gpus import vendors
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.launch import masking
from gpuwrap.launch.context import Context
from gpuwrap.launch.decide import Serve
from gpuwrap.runtimes.launch import Launch, Rewritten
from gpuwrap.settings.values import Settings


def no_cards() -> GrantedCards:
    return GrantedCards((), vendors=vendors.possible())


def for_grant(
    launch: Launch[Rewritten], grant: GrantedCards, settings: Settings, console: Console
) -> tuple[Rewritten, GrantedCards]:
    """Show the launch's warnings, and return it rewritten, with the grant as it will have it."""
    if not (settings.dry_run or grant.cards):
        launch.check_extras()
    grant, warnings = masking.settle(launch, grant, settings)
    for warning in warnings:
        console.note(warning)
    return launch.rewrite(grant, settings.patterns, settings.cdi), grant


def needs_no_lease(launch: Launch[Any], decision: Serve, context: Context) -> bool:
    """Whether this is a container that gets neither a card nor a lease."""
    want = decision.want
    is_special = launch.on_host or want.request.is_monitor or want.settings.dry_run
    return want.is_cardless and not (is_special or context.job.needs_own_lease(want.settings))


def for_cpu(launch: Launch[Rewritten], decision: Serve, context: Context) -> Rewritten:
    settings = decision.want.settings
    console = context.console(settings)
    for note in decision.notes:
        console.note(note)
    return for_grant(launch, no_cards(), settings, console)[0]
