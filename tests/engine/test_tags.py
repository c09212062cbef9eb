import asyncio
import math

import pytest

import vfnb as vf
from tests.endpoint import sums
from tests.support import correct, files_in, resume, says


async def test_the_listing_shows_tags_the_system_prompt_and_cost(serve):
    env, url = vf.Env(sums(2), rewards=[correct], system_prompt="Be brief."), serve().url
    priced = await resume(env, vf.Model("m", base_url=url, prices={"input": 1, "output": 2}), tags={"step": 200})
    await env.start(vf.Model("m", base_url=url), name="b", tags={"data": ["v1", "v2"]}, progress=False)
    listed = vf.list_runs().set_index("name")
    assert listed.tags.to_dict() == {"a": {"step": 200}, "b": {"data": ["v1", "v2"]}}
    assert set(listed.system_prompt) == {"Be brief."}
    assert listed.cost["a"] == priced.cost == pytest.approx(40e-6) and math.isnan(listed.cost["b"])


async def test_a_resume_lays_tags_over_the_saved_ones_and_pays_nothing(serve):
    endpoint, env = serve(), vf.Env(sums(2), rewards=[correct])
    for tags in ({"step": 1, "kept": True, "gone": 0}, None, {"step": 2, "gone": None}):
        await resume(env, vf.Model("m", base_url=endpoint.url), tags=tags)
    assert vf.list_runs().tags[0] == {"step": 2, "kept": True} and len(endpoint.bodies) == 2


async def test_starting_a_live_run_again_with_other_tags_gives_that_run_with_them():
    async def never(messages):
        await asyncio.Event().wait()

    env, model = vf.Env(sums(1), rewards=[correct]), vf.Model.from_function(never)
    env.start(model, name="a", tags={"step": 1}, progress=False)
    env.start(model, name="a", tags={"step": 2}, progress=False).stop()
    assert vf.list_runs().tags[0] == {"step": 2}


async def test_tags_are_checked_and_hold_no_key(serve):
    env = vf.Env(sums(1), rewards=[correct])
    for bad in (["baseline"], "baseline", {1: "a"}):
        with pytest.raises(vf.ConfigError, match="tags must be a dict"):
            await resume(env, says("1"), tags=bad)
    model = vf.Model("m", base_url=serve().url, api_key="a-secret-for-tags")
    await resume(env, model, tags={"how": {"with": ["key a-secret-for-tags"]}})
    assert not any(b"a-secret-for-tags" in content for content in files_in("runs").values())
