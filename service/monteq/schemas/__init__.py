"""The HTTP contract as pydantic models, shared by the service and the client."""
