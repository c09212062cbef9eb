import vfnb as vf
from tests.endpoint import Endpoint


def add(messages):
    number = int(messages[-1].text.split()[2])
    return "I give up." if number % 10 == 9 else str(number + 1)


def is_right(episode):
    return "give up" not in episode.traces[0].last_reply


rows = [{"prompt": f"What is {n} + 1?", "answer": str(n + 1 + (n == 3))} for n in range(50)]
run = vf.wait(vf.Env(rows, rewards=[vf.graders.number]).run(vf.Model.from_function(add), rollouts=4, progress=False))
judging = Endpoint(lambda body: "GRADE: yes" if "I give up" in str(body) else "GRADE: no")
judge = vf.Model("judge", base_url=judging.url)


def check(page):
    assert round(page.scanned.summary(metric="gave_up").mean, 6) == 0.1
    assert page.corrected.interval[0] < 0.9 < page.corrected.interval[1]
    assert page.suspects.task_idx.tolist()[0] == 3
