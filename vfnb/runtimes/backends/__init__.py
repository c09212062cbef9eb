"""The built-in runtimes. To add one, subclass `Runtime` in a module named after it, and list it here."""

BUILT_IN = {"bubblewrap": "BubblewrapRuntime", "docker": "DockerRuntime", "subprocess": "SubprocessRuntime"}
"""The class in each module. A module is imported only when its runtime is used."""
