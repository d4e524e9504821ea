"""The HTTP layer: thin routes over the services, and all waiting that must not hold a thread."""
