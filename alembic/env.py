"""Alembic's entry point. Monteq hands it a connection that is already in a locked transaction."""

from alembic import context

from monteq.storage.schema import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata)
context.run_migrations()
