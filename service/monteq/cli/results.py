"""Commands that print a learner's status, policy and values."""

from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

import typer

from monteq.cli.options import (
    JsonOption,
    LearnerNameArgument,
    PolicyKindChoice,
    UrlOption,
    create_client,
    get_learner_and_warn,
)
from monteq.cli.output import (
    format_cell,
    print_fields,
    print_json,
    print_learner_warnings,
    print_stderr,
    print_table,
)
from monteq.cli.state_tables import list_space_elements, print_state_grids, print_states

if TYPE_CHECKING:
    from monteq.client.tables import Table
    from monteq.schemas.reads import Evaluation

AllStatesOption = Annotated[bool, typer.Option("--all", help="Also list states that have no data.")]


def list_learners(url: UrlOption = None, as_json: JsonOption = False) -> None:
    """List the learners and how far each has got."""
    with create_client(url) as client:
        learners = client.learners()
    if as_json:
        print_json(learners)
    elif not learners:
        print_stderr(
            "There are no learners yet. Try `monteq train FrozenLake-v1`, or `monteq import`."
        )
    else:
        columns = "name", "mdp", "algorithm", "episodes", "steps", "version", "accepted"
        rows = ([getattr(learner, column) for column in columns] for learner in learners)
        print_table(columns, rows)
        for learner in learners:
            print_learner_warnings(learner)


def show_policy(
    name: LearnerNameArgument,
    kind: Annotated[
        PolicyKindChoice, typer.Option(help="Any but greedy also shows each action's probability.")
    ] = "greedy",
    as_map: Annotated[
        bool, typer.Option("--map", help="Lay the actions out by two of the states' dimensions.")
    ] = False,
    show_all: AllStatesOption = False,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a learner's best action in each state."""
    with create_client(url) as client:
        learner = get_learner_and_warn(client, name)
        table = learner.policy(kind)
        if as_json:
            return print_json(_convert_table_to_dict(table))
        names = dict(
            zip(table.actions, list_space_elements(learner.mdp.display_actions), strict=True)
        )
        actions = list(map(names.get, table.greedy))
        if as_map:
            return print_state_grids(learner.mdp, actions, show_all)
        columns: list[tuple[str, Sequence[Any]]] = [("action", actions)]
        if kind != "greedy":
            headers = (f"p({format_cell(action)})" for action in names.values())
            columns += zip(headers, table.probabilities.T.tolist(), strict=True)
        row_mask = [show_all or action is not None for action in table.greedy]
        return print_states(learner.mdp, table.states, columns, row_mask)


def show_values(
    name: LearnerNameArgument,
    show_all: AllStatesOption = False,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a learner's value of each state, with its standard error."""
    with create_client(url) as client:
        learner = get_learner_and_warn(client, name)
        table = learner.values()
        if as_json:
            print_json(_convert_table_to_dict(table))
            return
        columns = [
            ("value", table.values.tolist()),
            ("standard_error", table.standard_errors.tolist()),
            ("visits", table.visits.tolist()),
        ]
        print_states(learner.mdp, table.states, columns, (show_all | (table.visits > 0)).tolist())
    if table.reason:
        print_stderr(table.reason)


def evaluate_policy(
    name: LearnerNameArgument, url: UrlOption = None, as_json: JsonOption = False
) -> None:
    """Show the score, episode length and value of a learner's policy, with 95% intervals."""
    with create_client(url) as client:
        evaluation = get_learner_and_warn(client, name).evaluation()
    if as_json:
        print_json(evaluation)
    else:
        print_fields(_format_evaluation(evaluation))


def _format_evaluation(evaluation: Evaluation) -> dict[str, object]:
    from monteq.client.evaluation_summary import format_estimate, format_estimates

    return {
        "episodes": evaluation.episodes,
        **format_estimates(evaluation),
        "logged policy": evaluation.logged_value,
        "difference": format_estimate(
            evaluation.difference, evaluation.difference_lower, evaluation.difference_upper
        ),
        "verdict": evaluation.verdict,
        "effective sample size": evaluation.effective_sample_size,
        "mean weight": evaluation.mean_weight,
        "coverage": evaluation.coverage,
    }


def _convert_table_to_dict(table: Table) -> dict[str, Any]:
    """Convert `table` to the API's response format, with all pages merged."""
    names = (column.name for column in fields(table) if column.name != "_mdp")
    return {name: getattr(table, name) for name in names}
