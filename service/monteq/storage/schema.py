"""The database schema. Migrations create it, and a test checks that they match this module.

Ids are random, so none is ever reused. A learner's id is the first key column of all its rows.
Times are Unix seconds. Blobs are stored in rows that are never updated.
"""

import secrets
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

STATE_FORMAT = 3  # the layout of learners' stored arrays: see `services/state_migration.py`

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "uq": "%(table_name)s_%(column_0_name)s_uq",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
    }
)


def generate_id() -> int:
    return secrets.randbits(63)


def _make_primary_key_column(name: str, owner: str | None = None) -> Column[int]:
    reference = [ForeignKey(owner, ondelete="CASCADE")] if owner else []
    return Column(name, BigInteger, *reference, primary_key=True, autoincrement=False)


def _make_required_columns(column_type: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, column_type, nullable=False) for name in names]


def _make_counter_columns(*names: str) -> list[Column[int]]:
    return [Column(name, BigInteger, nullable=False, default=0) for name in names]


mdps = Table(
    "mdps",
    metadata,
    _make_primary_key_column("id"),
    Column("name", Text, nullable=False, unique=True),
    *_make_required_columns(Text, "digest"),
    *_make_required_columns(BigInteger, "transition_count"),
    *_make_required_columns(Double, "created_at"),
    *_make_required_columns(Text, "spec"),  # JSON, without the transitions
    Column("transitions", LargeBinary),
)

learners = Table(
    "learners",
    metadata,
    _make_primary_key_column("id"),
    Column("name", Text, unique=True),  # null while a replay fills its log, and once deleted
    Column("mdp_id", BigInteger, ForeignKey("mdps.id"), nullable=False),
    *_make_required_columns(Text, "digest", "settings"),
    *_make_required_columns(Double, "created_at"),
)

learner_policies = Table(
    "learner_policies",
    metadata,
    _make_primary_key_column("learner_id", "learners.id"),
    *_make_required_columns(Text, "given"),  # JSON, as the API returns it
    *_make_required_columns(LargeBinary, "blob"),
)

# Ingest locks a learner's row in `logs` and workers lock its row in `cursors`, so they never wait.
logs = Table(
    "logs",
    metadata,
    _make_primary_key_column("learner_id", "learners.id"),
    *_make_counter_columns(
        "accepted", "accepted_episodes", "accepted_steps", "stored_bytes", "pruned_through"
    ),
    Column("last_accepted_at", Double),
)

batches = Table(
    "batches",
    metadata,
    _make_primary_key_column("learner_id", "logs.learner_id"),
    _make_primary_key_column("sequence"),
    *_make_required_columns(Integer, "episodes", "steps"),
    *_make_required_columns(Double, "accepted_at", "min_reward", "max_reward"),
    Column("tag", Text),
    Column("ignored_columns", Text),  # JSON
    Column("idempotency_key", Text),
    Column("body_digest", Text),
    Column("failure", Text),
    # Identifies the episodes across replays, as a share of the batch that was first posted.
    *_make_required_columns(BigInteger, "origin", "origin_first", "origin_episodes"),
    *_make_required_columns(Double, "share_low", "share_high"),
    Index(
        "batches_idempotency_key_uq",
        "learner_id",
        "idempotency_key",
        unique=True,
        sqlite_where=text("idempotency_key IS NOT NULL"),
        postgresql_where=text("idempotency_key IS NOT NULL"),
    ),
    sqlite_with_rowid=False,
)

payloads = Table(
    "payloads",
    metadata,
    _make_primary_key_column("learner_id", "logs.learner_id"),
    _make_primary_key_column("sequence"),
    *_make_required_columns(LargeBinary, "blob"),
)

cursors = Table(
    "cursors",
    metadata,
    _make_primary_key_column("learner_id", "learners.id"),
    *_make_counter_columns("version", "processed_steps", "failed_batches"),
    *_make_counter_columns(
        "episodes", "steps", "truncated_episodes", "skipped_episodes", "overflowed"
    ),
    *_make_counter_columns("snapshot_version", "snapshot_bytes", "delta_bytes"),
    *_make_counter_columns("snapshot_first_part"),  # the snapshot's parts are numbered from here
    Column("state_format", BigInteger, nullable=False, default=STATE_FORMAT),
    *_make_counter_columns("migration_attempts"),  # unfinished attempts to convert the state
    *_make_counter_columns("changed_at_step"),  # the step of the last detected drift, or 0
    *_make_counter_columns("stamp"),  # the commit id: random, and new with each commit
    *_make_counter_columns("strikes"),  # unfinished attempts to apply the next batch
    *_make_counter_columns("deleted"),  # 1 while the learner's data is being purged
    Column("set_aside", Text),  # the reason why workers skip this learner
)

deltas = Table(
    "deltas",
    metadata,
    _make_primary_key_column("learner_id", "cursors.learner_id"),
    _make_primary_key_column("version"),
    *_make_required_columns(BigInteger, "base_version"),
    *_make_required_columns(LargeBinary, "blob"),
    *_make_counter_columns("stamp", "pieces"),  # the `delta_pieces` rows that precede the blob
)

# The leading chunks of large deltas. `stamp` separates those of workers racing for one version.
delta_pieces = Table(
    "delta_pieces",
    metadata,
    _make_primary_key_column("learner_id", "cursors.learner_id"),
    _make_primary_key_column("version"),
    _make_primary_key_column("stamp"),
    _make_primary_key_column("piece"),
    *_make_required_columns(LargeBinary, "blob"),
)

snapshots = Table(
    "snapshots",
    metadata,
    _make_primary_key_column("learner_id", "cursors.learner_id"),
    _make_primary_key_column("version"),
    _make_primary_key_column("part"),
    *_make_required_columns(LargeBinary, "blob"),
)

policies = Table(
    "policies",
    metadata,
    _make_primary_key_column("id"),
    Column("name", Text, nullable=False, unique=True),
    Column("mdp_id", BigInteger, ForeignKey("mdps.id"), nullable=False),
    *_make_required_columns(Text, "learner"),
    *_make_required_columns(BigInteger, "learner_id", "version", "episodes"),
    *_make_required_columns(Double, "created_at"),
    *_make_required_columns(LargeBinary, "blob"),
)

# The source learner (`teacher_id`) and version of a saved policy or of a learner's target policy.
lineages = Table(
    "lineages",
    metadata,
    _make_primary_key_column("owner_id"),
    *_make_required_columns(BigInteger, "teacher_id", "version"),
    Index("lineages_teacher_ix", "teacher_id"),
)

# The origin columns of a deleted source learner's receipts.
taught_batches = Table(
    "taught_batches",
    metadata,
    _make_primary_key_column("teacher_id"),
    _make_primary_key_column("sequence"),
    *_make_required_columns(BigInteger, "origin", "origin_first"),
    *_make_required_columns(Double, "share_low", "share_high"),
)

keys = Table(
    "keys",
    metadata,
    Column("name", Text, primary_key=True),
    *_make_required_columns(Text, "role", "digest"),
    *_make_required_columns(Double, "created_at"),
)
