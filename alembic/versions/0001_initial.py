"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "keys",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("keys_pk")),
    )
    op.create_table(
        "mdps",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("transition_count", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("spec", sa.Text(), nullable=False),
        sa.Column("transitions", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("mdps_pk")),
        sa.UniqueConstraint("name", name=op.f("mdps_name_uq")),
    )
    op.create_table(
        "sources",
        sa.Column("owner_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("sequence", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("origin", sa.BigInteger(), nullable=False),
        sa.Column("origin_first", sa.BigInteger(), nullable=False),
        sa.Column("share_low", sa.Double(), nullable=False),
        sa.Column("share_high", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("owner_id", "sequence", name=op.f("sources_pk")),
    )
    op.create_index("sources_origin_ix", "sources", ["owner_id", "origin"], unique=False)
    op.create_table(
        "learners",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("mdp_id", sa.BigInteger(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("settings", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["mdp_id"], ["mdps.id"], name=op.f("learners_mdp_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("learners_pk")),
        sa.UniqueConstraint("name", name=op.f("learners_name_uq")),
    )
    op.create_table(
        "policies",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("mdp_id", sa.BigInteger(), nullable=False),
        sa.Column("learner", sa.Text(), nullable=False),
        sa.Column("learner_id", sa.BigInteger(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("episodes", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("blob", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["mdp_id"], ["mdps.id"], name=op.f("policies_mdp_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("policies_pk")),
        sa.UniqueConstraint("name", name=op.f("policies_name_uq")),
    )
    op.create_table(
        "cursors",
        sa.Column("learner_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("processed_steps", sa.BigInteger(), nullable=False),
        sa.Column("failed_batches", sa.BigInteger(), nullable=False),
        sa.Column("episodes", sa.BigInteger(), nullable=False),
        sa.Column("steps", sa.BigInteger(), nullable=False),
        sa.Column("truncated_episodes", sa.BigInteger(), nullable=False),
        sa.Column("skipped_episodes", sa.BigInteger(), nullable=False),
        sa.Column("overflowed", sa.BigInteger(), nullable=False),
        sa.Column("snapshot_version", sa.BigInteger(), nullable=False),
        sa.Column("snapshot_bytes", sa.BigInteger(), nullable=False),
        sa.Column("delta_bytes", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(
            ["learner_id"], ["learners.id"], name=op.f("cursors_learner_id_fk"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("learner_id", name=op.f("cursors_pk")),
    )
    op.create_table(
        "learner_policies",
        sa.Column("learner_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("given", sa.Text(), nullable=False),
        sa.Column("blob", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["learner_id"],
            ["learners.id"],
            name=op.f("learner_policies_learner_id_fk"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("learner_id", name=op.f("learner_policies_pk")),
    )
    op.create_table(
        "logs",
        sa.Column("learner_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("accepted", sa.BigInteger(), nullable=False),
        sa.Column("accepted_episodes", sa.BigInteger(), nullable=False),
        sa.Column("accepted_steps", sa.BigInteger(), nullable=False),
        sa.Column("stored_bytes", sa.BigInteger(), nullable=False),
        sa.Column("pruned_through", sa.BigInteger(), nullable=False),
        sa.Column("last_accepted_at", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(
            ["learner_id"], ["learners.id"], name=op.f("logs_learner_id_fk"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("learner_id", name=op.f("logs_pk")),
    )
    op.create_table(
        "batches",
        sa.Column("learner_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("sequence", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("episodes", sa.Integer(), nullable=False),
        sa.Column("steps", sa.Integer(), nullable=False),
        sa.Column("accepted_at", sa.Double(), nullable=False),
        sa.Column("min_reward", sa.Double(), nullable=False),
        sa.Column("max_reward", sa.Double(), nullable=False),
        sa.Column("tag", sa.Text(), nullable=True),
        sa.Column("ignored_columns", sa.Text(), nullable=True),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("body_digest", sa.Text(), nullable=True),
        sa.Column("failure", sa.Text(), nullable=True),
        sa.Column("origin", sa.BigInteger(), nullable=False),
        sa.Column("origin_first", sa.BigInteger(), nullable=False),
        sa.Column("origin_episodes", sa.BigInteger(), nullable=False),
        sa.Column("share_low", sa.Double(), nullable=False),
        sa.Column("share_high", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["learner_id"],
            ["logs.learner_id"],
            name=op.f("batches_learner_id_fk"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("learner_id", "sequence", name=op.f("batches_pk")),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "batches_idempotency_key_uq",
        "batches",
        ["learner_id", "idempotency_key"],
        unique=True,
        sqlite_where=sa.text("idempotency_key IS NOT NULL"),
        postgresql_where=sa.text("idempotency_key IS NOT NULL"),
    )
    op.create_table(
        "deltas",
        sa.Column("learner_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("base_version", sa.BigInteger(), nullable=False),
        sa.Column("blob", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["learner_id"],
            ["cursors.learner_id"],
            name=op.f("deltas_learner_id_fk"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("learner_id", "version", name=op.f("deltas_pk")),
    )
    op.create_table(
        "payloads",
        sa.Column("learner_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("sequence", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("blob", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["learner_id"],
            ["logs.learner_id"],
            name=op.f("payloads_learner_id_fk"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("learner_id", "sequence", name=op.f("payloads_pk")),
    )
    op.create_table(
        "snapshots",
        sa.Column("learner_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("part", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("blob", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["learner_id"],
            ["cursors.learner_id"],
            name=op.f("snapshots_learner_id_fk"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("learner_id", "version", "part", name=op.f("snapshots_pk")),
    )
    if op.get_bind().dialect.name == "postgresql":
        # Blobs are compressed already, and Postgres is slow to find that out.
        for table in "learner_policies", "payloads", "deltas", "snapshots", "policies":
            op.execute(f"ALTER TABLE {table} ALTER blob SET STORAGE EXTERNAL")
        op.execute("ALTER TABLE mdps ALTER transitions SET STORAGE EXTERNAL")
