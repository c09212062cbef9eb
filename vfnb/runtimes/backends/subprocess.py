"""The subprocess runtime: commands run on this machine in a scratch folder, with no isolation."""

import os
import re
import tempfile

from vfnb.records.errors import ConfigError
from vfnb.runtimes.config import RuntimeConfig
from vfnb.runtimes.process import Spawned
from vfnb.runtimes.supervised import SupervisedRuntime
from vfnb.support.keys import redact

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|COOKIE|AUTH(?!OR_)|(^|_)(PASS|PAT)$", re.IGNORECASE)
_URL_WITH_LOGIN = re.compile(r"://[^/@\s]+@")


class SubprocessRuntime(SupervisedRuntime):
    """A scratch folder. Its commands inherit this process's variables, but for those that look like secrets."""

    @classmethod
    def check(cls, config: RuntimeConfig) -> None:
        if os.name != "posix":
            raise ConfigError("The subprocess runtime needs Linux or macOS. On Windows, use WSL or docker.")
        super().check(config)

    async def setup(self) -> None:
        self.workdir = os.path.join(os.path.realpath(tempfile.gettempdir()), self.name)
        await self._build({})

    async def spawn(self, argv: list[str], env: dict[str, str]) -> Spawned:
        inherited = {name: value for name, value in os.environ.items() if not _is_secret(name, value)}
        return await self._spawn(argv, inherited | env, warm=False)


def _is_secret(name: str, value: str) -> bool:
    # A placeholder key such as "local" may well be a word in one of these.
    if name in ("PATH", "HOME"):
        return False
    return bool(_SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value) or redact(value) != value)
