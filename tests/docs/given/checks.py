def check(page):
    assert page.validation.counts["valid"] == 5
