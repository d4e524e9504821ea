"""Record the format of each learner's stored state, and the progress of its migration."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # Releases 0.1.0 and 0.2.0 wrote state format 1. `services/state_migration.py` converts it.
    defaults = {"state_format": "1", "migration_attempts": "0", "snapshot_first_part": "0"}
    for name, default in defaults.items():
        op.add_column(
            "cursors", sa.Column(name, sa.BigInteger(), nullable=False, server_default=default)
        )
