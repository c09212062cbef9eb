"""Take the answer out of a reply, for rewards of your own.

Each function ignores thinking and returns None when there is no answer. Each also accepts None, so they chain:

    vf.extract.json(vf.extract.tag(reply, "result"))
"""

from vfnb.scoring.graders.fences import code
from vfnb.scoring.graders.json_values import json
from vfnb.scoring.graders.numerals import number
from vfnb.scoring.graders.reader import boxed, choice, tag
from vfnb.scoring.graders.thinking import without_thinking

__all__ = ["boxed", "choice", "code", "json", "number", "tag", "without_thinking"]
