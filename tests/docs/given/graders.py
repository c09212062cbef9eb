import vfnb as vf
from tests.support import says


def check(page):
    assert [vf.graders.number(reply, 18) for reply in ("So she makes **$18** a day.", "It is 17 or 18.")] == [1, 0]
    assert [vf.wait(page.env.run(says(reply), progress=False))[0].reward for reply in ("0.67", "0.6")] == [1, 0]
    assert page.reason == "read “17” after “The answer is”"
    assert page.same_items('<items>["pear", "fig"]</items>', ["fig", "pear"]) is True
    assert page.same_items("No tag.", ["fig"]) is False
