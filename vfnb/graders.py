"""Ready-made rewards that compare a reply's final answer with a reference: `(reply, answer) -> vf.Score`.

They ignore thinking, accept a list of right answers, and give 0 to a reply with no answer or with several. The score's
`reason` says what was read. A reference that cannot be read raises ValueError, so its episode is unscored.
Set options with `functools.partial`:

    vf.Env(tasks, rewards=[functools.partial(vf.graders.number, tolerance=0.01)])

`code` is the exception: it takes `tests` in place of `answer`, runs them in a sandbox, and is awaited.
"""

from vfnb.scoring.code import code
from vfnb.scoring.graders.graders import choice, exact, json_schema, math, number, regex, similarity

__all__ = ["choice", "code", "exact", "json_schema", "math", "number", "regex", "similarity"]
