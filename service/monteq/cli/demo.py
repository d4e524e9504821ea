"""`monteq demo`: start the service and train a Blackjack learner through it."""

import os
import threading
import time
from typing import Annotated

import typer

from monteq.cli.admin import DatabaseUrlOption, load_settings
from monteq.cli.options import SeedOption, create_client
from monteq.cli.output import print_stderr, print_stdout, show_progress
from monteq.errors import MonteqError

LEARNER_NAME, MDP_NAME = "demo", "demo-blackjack"


def run_demo(
    port: Annotated[int | None, typer.Option(help="By default 8000.")] = None,
    database_url: DatabaseUrlOption = None,
    seed: SeedOption = None,
) -> None:
    """Start the service, learn Blackjack over HTTP, and keep serving."""
    settings = load_settings(
        host="127.0.0.1", port=port, database_url=database_url, no_worker=False
    )
    from monteq.server import run_server

    def start_training(url: str) -> None:
        threading.Thread(target=_train_and_report, args=(url, seed), daemon=True).start()

    run_server(settings, on_listening=start_training)


def _train_and_report(url: str, seed: int | None) -> None:
    import numpy as np

    from monteq.cli import blackjack

    start_time = time.perf_counter()
    try:
        with (
            create_client(url) as client,
            show_progress("Playing Blackjack", sum(blackjack.HANDS_PER_ROUND)) as report_progress,
        ):
            client.create_mdp(MDP_NAME, **blackjack.MDP_SPEC)
            learner = client.create_learner(
                LEARNER_NAME, mdp=MDP_NAME, algorithm="mc_exploring_starts"
            )
            for hand_count in blackjack.train_learner(learner, np.random.default_rng(seed)):
                report_progress(hand_count)
            policy = learner.policy()
    except MonteqError as error:
        print_stderr(f"error: {error}")
        os._exit(1)  # sys.exit would end only this thread, not the server
    for line in [
        "",
        f"Played {hand_count:,} hands in {time.perf_counter() - start_time:.1f} s.",
        "Your sum is down the side, the dealer's card along the top. H is hit, . is stick.",
        "",
        *blackjack.format_strategy_card(policy),
        "",
        f"Still serving at {url}. Try `monteq values {LEARNER_NAME}`; stop with Ctrl-C.",
    ]:
        print_stdout(line)
