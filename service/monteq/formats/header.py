"""Mapping of a file's column names to roles in a step table, with suggestions for near misses."""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from shlex import quote

from monteq.core.columns import NUMERIC_STEP_COLUMNS, normalize_column_name, resolve_column_names
from monteq.core.mdp import Mdp
from monteq.core.spaces import get_dimension_names
from monteq.errors import InvalidInput, TooLarge, format_value

MAX_COLUMNS = 10_000
ROW_NUMBER_COLUMN = "Row"  # the row number in the file; roles are lowercase, so none collides
BATCH_COLUMN = "monteq_batch"  # written by export, so that import keeps batch boundaries
UNORDERED_COLUMN = "monteq_unordered"  # written by export: the batch's `is_unordered`
TIME_COLUMN = "monteq_time"  # the role of the column that `monteq import --time` names
RLLIB_COLUMN_NAMES = {
    "episode": "eps_id",
    "step": "t",
    "state": "obs",
    "next_state": "new_obs",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminateds",
    "truncated": "truncateds",
    "behavior_probability": "action_prob",
}
# Synonyms only produce a hint and are never assumed: Gymnasium's `prob`, for example, is the
# probability of the transition and not of the action.
_SYNONYM_PATTERNS = {
    "episode": r"(ep|eps|episode|trajectory|traj|run|session|game)(id|no|number|index|idx)?",
    "step": r"t|time|timestamp|(time)?step(id|no|number|index|idx)?",
    "state": r"s|obs|observations?|context",
    "action": r"a|act|arm|decision|choice",
    "reward": r"r|rew|payoff|profit",
    "next_state": r"(next|new|to|successor)(s|states?|obs|observations?)\d*"
    r"|(s|state|obs|observation)(next|new|prime|after|'|′)|sp|successor",
    "terminated": r"(is)?(terminations?|terminated|ended)",
    "truncated": r"(is)?(truncations?|truncated|timeouts?|timedout|timelimit(\.truncated)?|cutoff)",
    "behavior_probability": r"(behaviou?r|action|logging|logged|policy)?"
    r"(p|probs?|probabilit(y|ies)|propensit(y|ies)(score)?|pscore)",
    "duration": r"dt|elapsed(time)?|timetaken|duration\w+|(holding|sojourn)time",
    "legal_actions": r"(legal|valid|available|allowed|possible)(actions?|moves)|(action)?masks?",
}
_MIN_TYPO_SIMILARITY = 0.8


class Header:
    """Selects a file's columns, and records their original names and the ignored ones.

    A role is the normalized name of a standard column or of a dimension's column. `renames` maps a
    role to its name in the file, and `ignore` lists columns that must get no role.
    """

    def __init__(
        self,
        state_dimensions: Sequence[str] = (),
        action_dimensions: Sequence[str] = (),
        renames: Mapping[str, str] | None = None,
        ignore: Sequence[str] = (),
        *,
        open_states: bool = False,
        continuous_dimensions: Sequence[str] = (),
    ) -> None:
        states = list(map(normalize_column_name, state_dimensions))
        self.dimension_roles = {
            "state": states,
            "next_state": [f"next_{name}" for name in states],
            "action": list(map(normalize_column_name, action_dimensions)),
        }
        dimension_roles = [role for roles in self.dimension_roles.values() for role in roles]
        self.role_by_standard_column = resolve_column_names(dimension_roles)
        self.roles = [*self.role_by_standard_column.values(), *dimension_roles]
        numeric_columns = "reward", *(step_column.column for step_column in NUMERIC_STEP_COLUMNS)
        self.number_roles = {self.role_by_standard_column[column] for column in numeric_columns}
        for name in map(normalize_column_name, continuous_dimensions):
            self.number_roles |= {name, f"next_{name}"}
        self.string_roles = {"state", "next_state"} if open_states else set()
        self._ignore_keys = set(map(normalize_column_name, ignore))
        self.renames = {normalize_column_name(role): name for role, name in (renames or {}).items()}
        if unknown := self.renames.keys() - set(self.roles):
            raise InvalidInput(
                f"{format_value(min(unknown))} is not one of {', '.join(self.roles)}"
            )
        self.name_by_role: dict[str, str] = {}
        self._ignored_names: dict[str, None] = {}
        self.uses_decimal_comma = False  # set by the CSV reader for semicolon-delimited files

    @classmethod
    def from_mdp(
        cls, mdp: Mdp, renames: Mapping[str, str] | None = None, ignore: Sequence[str] = ()
    ) -> Header:
        dimensions = get_dimension_names(mdp.states), get_dimension_names(mdp.actions)
        continuous = [name for name, kind, _ in mdp.state_dimensions if kind == "continuous"]
        return cls(
            *dimensions, renames, ignore, open_states=mdp.open, continuous_dimensions=continuous
        )

    def add_column(self, role: str, name: str) -> None:
        """Read the file's column `name` under the additional `role`."""
        key = normalize_column_name(name)
        self.roles.append(role)
        self.renames[role] = name
        self._ignore_keys.discard(key)
        self._ignored_names = dict.fromkeys(
            other for other in self._ignored_names if normalize_column_name(other) != key
        )

    @property
    def ignored_columns(self) -> list[str]:
        return [re.sub(r"[\x00-\x1f]", " ", name[:200]) for name in self._ignored_names]

    @property
    def unrecognized_columns(self) -> list[str]:
        """The columns that have no role and are not listed in `ignore`."""
        names = self.ignored_columns
        return [name for name in names if normalize_column_name(name) not in self._ignore_keys]

    @property
    def unrecognized_next_state_columns(self) -> list[str]:
        return [name for name in self.unrecognized_columns if _is_synonym(name, "next_state")]

    def suggest_column(self, role: str) -> str | None:
        """Return a hint if `role` has no column and an unrecognized column has a similar name."""
        if {role, *self.dimension_roles.get(role, ())} & self.name_by_role.keys():
            return None
        names = self.unrecognized_columns
        name = next(
            (name for name in names if _is_synonym(name, role) or _is_typo(name, role)), None
        )
        return name and (
            f"{format_value(name)} is not read. If it means {role}, rename it, or import with "
            f"--column {quote(f'{role}={name}')}"
        )

    def count_recognized_names(self, names: Sequence[str]) -> int:
        """Count the distinct `names` that map to a role."""
        keys = list(map(normalize_column_name, names))
        return len(self._map_keys_to_roles(set(keys)).keys() & keys)

    def select_columns(self, names: Sequence[str]) -> dict[str, int]:
        """Return the index in `names` of each role's column, and record the others as ignored."""
        if len(names) + len(self._ignored_names) > 2 * MAX_COLUMNS or len(names) > MAX_COLUMNS:
            raise TooLarge(f"the table exceeds the limit of {MAX_COLUMNS:,} columns")
        keys = list(map(normalize_column_name, names))
        roles = self._map_keys_to_roles(set(keys))
        column_indices: dict[str, int] = {}
        for index, (name, key) in enumerate(zip(names, keys, strict=True)):
            if key not in roles:
                self._ignored_names[name] = None
            elif column_indices.setdefault(roles[key], index) != index:
                other = format_value(names[column_indices[roles[key]]])
                raise InvalidInput(f"duplicates column {other}: keep only one", column=name)
            else:
                self.name_by_role[roles[key]] = name
        return column_indices

    def select_column_names(self, names: Sequence[str]) -> dict[str, str]:
        return {role: names[index] for role, index in self.select_columns(names).items()}

    def _map_keys_to_roles(self, keys: set[str]) -> dict[str, str]:
        is_rllib = "episode" not in keys and RLLIB_COLUMN_NAMES["episode"] in keys
        aliases = {
            role: name for role, name in RLLIB_COLUMN_NAMES.items() if is_rllib and role not in keys
        }
        roles = {aliases.get(role, role): role for role in self.roles if role not in self.renames}
        roles |= {normalize_column_name(name): role for role, name in self.renames.items()}
        if unmatched := keys - roles.keys():
            # NextState also matches next_state, unless the file has both.
            absent = {_to_compact_key(key): role for key, role in roles.items() if key not in keys}
            roles |= {
                key: match
                for key in unmatched
                if (match := absent.get(_to_compact_key(key))) is not None
            }
        roles = {key: role for key, role in roles.items() if key not in self._ignore_keys}
        present_roles = set(map(roles.get, keys))
        for element_role, dimension_roles in self.dimension_roles.items():
            if dimension_roles and present_roles >= {element_role, *dimension_roles}:
                roles = {key: role for key, role in roles.items() if role != element_role}
        return roles

    def build_missing_column_error(self, role: str, hint: str = "") -> InvalidInput:
        if role == "episode":
            hint = self._suggest_episode_options()
        all_names = [*self.name_by_role.values(), *self._ignored_names]
        names = ", ".join(map(format_value, all_names[:20]))
        detail = f"the table has no such column{hint}. Its columns: {names or 'none'}"
        if suggestion := self.suggest_column(role):
            detail += f". {suggestion}"
        return InvalidInput(detail, column=self.renames.get(role, role))

    def _suggest_episode_options(self) -> str:
        """Suggest import options for a table without episode ids, based on its other columns."""
        hint = ": name it with `monteq import --column episode=NAME`, or give "
        has_flags = not self.name_by_role.keys().isdisjoint(["terminated", "truncated"])
        consecutive = "--consecutive if the rows are in order and flags end episodes"
        next_states = {"next_state", *self.dimension_roles["next_state"]} & self.name_by_role.keys()
        if next_states or self.unrecognized_next_state_columns:
            hint += "--rows transitions if each row has its next state"
        else:
            hint += "--rows decisions if each row is an episode of one step"
        return f"{hint}, or {consecutive}" if has_flags or self.unrecognized_columns else hint


def _to_compact_key(name: str) -> str:
    return normalize_column_name(name).replace("_", "")


def _is_synonym(name: str, role: str) -> bool:
    return role in _SYNONYM_PATTERNS and bool(
        re.fullmatch(_SYNONYM_PATTERNS[role], _to_compact_key(name))
    )


def _is_typo(name: str, role: str) -> bool:
    """Require the same first letter too: by similarity alone, `reaction` would match `action`."""
    name, role = _to_compact_key(name), _to_compact_key(role)
    return (
        name[:1] == role[:1] and SequenceMatcher(None, name, role).ratio() >= _MIN_TYPO_SIMILARITY
    )
