"""Configuration. Every field is also the environment variable MONTEQ_<FIELD>."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

MIB = 2**20


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="MONTEQ_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    database_url: SecretStr = SecretStr("sqlite:///monteq.db")
    no_worker: bool = False
    require_key: bool = False  # also on loopback, such as behind a reverse proxy
    metrics_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    log_format: Literal["auto", "json", "text"] = "auto"

    max_body_bytes: PositiveInt = 256 * MIB
    max_unpacked_bytes: PositiveInt = 512 * MIB
    max_json_values: PositiveInt = 32_000_000
    max_batch_steps: PositiveInt = 5_000_000
    max_cells: Annotated[int, Field(gt=0, le=1_000_000_000)] = 20_000_000
    max_transitions: PositiveInt = 5_000_000
    max_model_transitions: Annotated[int, Field(gt=0, le=1_000_000_000)] = 4_000_000
    max_backlog_steps: PositiveInt = 50_000_000
    max_backlog_batches: PositiveInt = 10_000
    max_incoming_bytes: PositiveInt = 512 * MIB
    stalled_body_seconds: PositiveFloat = 30
    cache_bytes: PositiveInt = 2048 * MIB
