"""The proxy through which an outside agent program reaches its model and tools."""
