def check(page):
    assert (list(page.result.table["mean"]), len(page.endpoint.bodies)) == ([1] * 6, 120)
