import vfnb as vf

rows = [{"prompt": reply, "answer": 7} for reply in ["7", "7", "7", "8", "seven", "no", "eh", "hm"]]
model = vf.Model.from_function(lambda messages: messages[-1].text)


def check(page):
    assert (page.summary.mean, page.summary.bounds) == (0.75, (0.375, 0.875))
