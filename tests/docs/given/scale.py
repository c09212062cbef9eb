import os

import vfnb as vf
from tests.endpoint import sums
from tests.support import correct

env = vf.Env(sums(2), rewards=[correct], metrics={"pid": lambda reply: os.getpid()})
model = vf.Model("gpt-6-luna")


def check(page):
    assert page.run.episodes.reward.tolist() == [1, 1]
    assert os.getpid() not in set(page.run.episodes.metric_pid)
