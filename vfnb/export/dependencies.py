"""The distributions that the package's imports need."""

import re
import sys
from collections.abc import Iterable
from importlib import metadata

from vfnb.export.remarks import Remarks


def requirements(modules: Iterable[str], extras: Iterable[str], remarks: Remarks) -> list[str]:
    """Only what came from an index is named, or pip might fetch a stranger's package of that name."""
    found: set[str] = set()
    for extra in sorted(extras):
        found.update(lines := _of_extra(extra))
        if not lines:
            remarks.note(f'It needs an extra of vfnb: pip install "/path/to/vfnb[{extra}]".')
    tops = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"vfnb", ""}
    owners = metadata.packages_distributions() if tops else {}
    for top in sorted(tops):
        if top not in owners:
            remarks.note(f"The code imports {top}, which no installed distribution owns. Add it to pyproject.toml.")
        for name in dict.fromkeys(owners.get(top, ())):
            distribution = metadata.distribution(name)
            if distribution.read_text("direct_url.json") and "conda" not in (distribution.read_text("INSTALLER") or ""):
                remarks.note(
                    f"{name} was not installed from an index, so it is not listed. Install it as you did here."
                )
            else:
                found.add(f"{name}>={distribution.version.partition('+')[0]}")
    return sorted(found, key=str.lower)


def _of_extra(extra: str) -> list[str]:
    """What `vfnb[extra]` stands for."""
    try:
        lines = metadata.requires("vfnb") or []
    except metadata.PackageNotFoundError:
        return []
    return [line.partition(";")[0].strip() for line in lines if re.search(rf"extra == ['\"]{extra}['\"]", line)]
