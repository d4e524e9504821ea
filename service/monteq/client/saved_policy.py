"""Immutable policies for production: stored in the service, or exported to a file."""

import os
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import ValidationError

from monteq.client.array_batches import ColumnLike, to_list
from monteq.client.atomic_write import open_atomic
from monteq.client.connection import Connection, JsonObject, build_resource_path
from monteq.client.policy import convert_policy_input
from monteq.client.tables import SavedTable, fetch_mdp, parse_elements, replace_nan, to_hashable
from monteq.core.arrays import Bools
from monteq.core.mdp import Mdp
from monteq.core.network import NetworkPolicy
from monteq.core.spaces import MAX_TABLE_CELLS, UNKNOWN_INDEX, Labels
from monteq.errors import InvalidInput, MonteqError, TooLarge
from monteq.schemas.mdps import MdpSpec
from monteq.schemas.policies import PolicyFile, PolicyInfo
from monteq.schemas.reads import Actions


class SavedPolicy:
    def __init__(self, connection: Connection, document: JsonObject) -> None:
        self.info = PolicyInfo.model_validate(document)
        self.name = self.info.name
        self._connection, self._path = connection, build_resource_path("policies", self.name)

    def __repr__(self) -> str:
        return f"<SavedPolicy {self.name}: {self.info.learner} at version {self.info.version}>"

    def act(
        self,
        states: ColumnLike,
        *,
        legal_actions: ColumnLike | None = None,
        include_q: bool = False,
    ) -> Actions:
        """Request the best legal action for each state, or None where the learner had no data."""
        body = {
            "states": replace_nan(states),
            "legal_actions": legal_actions,
            "include_q": include_q or None,
        }
        return parse_actions(self._connection.post(f"{self._path}/act", body))

    def table(self) -> SavedTable:
        table = self._connection.get_table(self._path)
        mdp = fetch_mdp(self._connection, self.info.mdp)
        if not (table["states"] or mdp.open):
            raise InvalidInput(
                f"{self.name} has no table, since {mdp.non_enumerable_reason}: query states with "
                "`act` (`include_q` adds the values), or export it as .json or .onnx"
            )
        return SavedTable._from_document(table, mdp)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as one JSON file or, if `path` ends in .onnx, as an ONNX model."""
        if Path(path).suffix.lower() == ".onnx":
            self._download().export_onnx(path)
            return
        with open_atomic(path) as file:
            file.write(self._fetch_file())

    def as_input(self, mdp: Mdp | None = None) -> JsonObject:
        """Return an API policy input that names this policy. The service converts it to `mdp`."""
        return {"policy": self.name}

    def delete(self) -> None:
        self._connection.request("DELETE", self._path)

    def _fetch_file(self) -> bytes:
        return self._connection.request("GET", f"{self._path}/export").content

    def _download(self) -> ExportedPolicy:
        return ExportedPolicy(PolicyFile.model_validate_json(self._fetch_file()))


class ExportedPolicy:
    """A policy loaded from a file that `SavedPolicy.export` wrote. It needs no service."""

    def __init__(self, file: PolicyFile) -> None:
        self.name, self._file = file.name, file
        self.info = PolicyInfo.model_validate(file, from_attributes=True)
        self._network = NetworkPolicy.from_document(file.network) if file.network else None
        spaces = {"states": file.state_space, "actions": file.action_space}
        self._mdp = mdp = Mdp(
            MdpSpec.model_validate({"name": file.mdp, "gamma": 1} | spaces),
            max_cells=MAX_TABLE_CELLS
            if file.network
            else max(len(file.greedy), 1) * len(file.actions),
        )
        self._states = Labels(file.states or ()) if mdp.open else mdp.states
        # The file lists bin midpoints, which cannot be recomputed from the edges.
        self._actions = parse_elements(file.actions)
        self._validate_sizes()

    def __repr__(self) -> str:
        return f"<ExportedPolicy {self.name}: {self._file.learner} at version {self._file.version}>"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls(PolicyFile.model_validate_json(Path(path).read_bytes()))
        except ValidationError as error:
            first_error = error.errors()[0]
            reason = ": ".join([*map(str, first_error["loc"][:1]), first_error["msg"]])
        except (InvalidInput, TooLarge) as error:
            reason = str(error)
        raise InvalidInput(f"{os.fspath(path)} is not an exported policy ({reason})")

    def act(
        self,
        states: ColumnLike,
        *,
        legal_actions: ColumnLike | None = None,
        include_q: bool = False,
    ) -> Actions:
        """Select the same actions as `SavedPolicy.act`, without a request."""
        file, mdp = self._file, self._mdp
        if include_q and self._network is None:
            raise InvalidInput("only a network policy's file has action values", "/include_q")
        elements = list(map(to_hashable, to_list(states)))
        rows = mdp.encode_states(elements, "/states", self._states).tolist()
        legal = (
            None if legal_actions is None else self._encode_legal_masks(legal_actions, len(rows))
        )
        indices: list[int | None] = [None] * len(rows)
        q = None
        if self._network:
            coordinates = mdp.encode_coordinates(elements, "/states")
            illegal = np.zeros((len(rows), len(self._actions)), bool) if legal is None else ~legal
            for mask, row in zip(illegal, rows if file.ranked else (), strict=False):
                mask[np.setdiff1d(np.arange(len(mask)), file.ranked[row])] = True
            selected = self._network.select_actions(coordinates, illegal)
            indices = np.where(illegal.all(axis=1), None, selected).tolist()  # type: ignore[call-overload]
            if include_q:
                q = np.where(illegal, None, self._network.compute_q(coordinates)).tolist()  # type: ignore[call-overload]
        elif legal is None:
            indices = [None if row == UNKNOWN_INDEX else file.greedy[row] for row in rows]
        else:
            rankings = (() if row == UNKNOWN_INDEX else file.ranked[row] for row in rows)
            indices = [
                next((index for index in ranking if is_legal[index]), None)
                for ranking, is_legal in zip(rankings, legal, strict=True)
            ]
        return Actions(
            version=file.version,
            actions=[None if index is None else self._actions[index] for index in indices],
            probabilities=[None if index is None else 1.0 for index in indices],
            q=q,
        )

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write a network policy as an ONNX model. Requires the `onnx` extra."""
        if self._network is None:
            raise InvalidInput(f"the policy {self.name} has no network: export it as .json")
        if find_spec("onnx") is None:
            raise MonteqError("exporting to ONNX requires the onnx package: run `pip install onnx`")
        from monteq.client.onnx_export import build_onnx_model

        model = build_onnx_model(self._network, self._file, len(self._mdp.state_dimensions))
        with open_atomic(path) as file:
            file.write(model.SerializeToString())

    def as_input(self, mdp: Mdp | None = None) -> JsonObject:
        """Convert to an API policy input, such as a `baseline`, for `mdp` or the original MDP."""
        file, source_mdp = self._file, self._mdp
        if self._network:
            raise InvalidInput(f"{self.name} has no table: pass the ExportedPolicy itself")
        greedy = np.array(file.greedy, float)[:, None]
        rows = np.where(np.isnan(greedy), np.nan, greedy == np.arange(source_mdp.actions.size))
        table = convert_policy_input(rows, file.states or [], source_mdp, mdp or source_mdp)
        return table | {"learner": file.learner, "version": file.version}

    def _validate_sizes(self) -> None:
        file, action_count = self._file, self._mdp.actions.size
        row_count = self._states.size
        for field, length, expected in (
            ("actions", len(file.actions), action_count),
            ("greedy", len(file.greedy), 0 if self._network else row_count),
            ("ranked", len(file.ranked), 0 if self._network and not file.ranked else row_count),
            (
                "network",
                self._network.action_count if self._network else action_count,
                action_count,
            ),
        ):
            if length != expected:
                raise InvalidInput(f"expected {expected:,} entries, got {length:,}", f"/{field}")
        for field, indices in ("greedy", file.greedy), ("ranked", chain.from_iterable(file.ranked)):
            if (index := max(filter(None, indices), default=0)) >= action_count:
                detail = f"expected action indices below {action_count}, got {index}"
                raise InvalidInput(detail, f"/{field}")
        dimensions = range(len(self._mdp.state_dimensions))
        if self._network and not set(self._network.encoding.dimensions.tolist()) <= set(dimensions):
            raise InvalidInput(f"expected dimension indices below {len(dimensions)}", "/network")

    def _encode_legal_masks(self, legal_actions: ColumnLike, state_count: int) -> Bools:
        if len(legal_actions) != state_count:
            detail = f"expected {state_count:,} lists, one per state, got {len(legal_actions):,}"
            raise InvalidInput(detail, "/legal_actions")
        lists = [list(map(to_hashable, to_list(actions))) for actions in legal_actions]
        masks = self._mdp.encode_action_masks(lists, "/legal_actions/{}")
        if [] in lists:
            detail = "expected at least one legal action, got none"
            raise InvalidInput(detail, f"/legal_actions/{lists.index([])}")
        return masks


def parse_actions(document: JsonObject) -> Actions:
    return Actions.model_validate(document | {"actions": parse_elements(document["actions"])})
