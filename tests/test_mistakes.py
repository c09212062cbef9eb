"""What a newcomer sees after a slip. `views/test_mistakes.py` has those in the calls of Env and Run."""

import re

import pytest

import vfnb as vf
from tests.kernel import Kernel
from tests.support import says


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    kernel.run("import vfnb as vf")
    yield kernel
    kernel.close()


def traceback_of(kernel, source):
    return re.sub(r"\x1b\[[\d;]*m", "", kernel.collect(kernel.send(source)).error)


@pytest.mark.parametrize("call", ["await env.run(model)", "vf.wait(env.run(model))"])
def test_a_notebook_shows_the_users_line_and_the_message_without_our_frames(kernel, call):
    kernel.run("env, model = vf.Env(['q'], rewards=[lambda gold: 1]), vf.Model.from_function(str)")
    shown = traceback_of(kernel, call)
    assert (call in shown, ".py" in shown, "'gold'" in shown.splitlines()[-1]) == (True, False, True), shown
    frames = kernel.value("[frame.filename for frame in __import__('traceback').extract_tb(sys.last_traceback)]")
    assert "signal.py" in frames


def test_a_cause_in_the_users_code_is_still_shown(kernel):
    source = """
        try:
            {}["mine"]
        except KeyError as error:
            raise vf.ConfigError("wrapped") from error
    """
    assert re.search(r"KeyError: 'mine'.*direct cause.*ConfigError: wrapped", traceback_of(kernel, source), re.DOTALL)


async def test_a_runs_warning_quotes_no_line_of_ours():
    with pytest.warns(vf.VfnbWarning, match="No episode finished") as caught:
        await vf.Env(["q"]).run(vf.Model.from_function(lambda messages: 1 / 0), progress=False)
    assert [warning.filename for warning in caught] == ["vfnb"]


@pytest.mark.parametrize("model", [vf.Model, vf.Model.local])
async def test_a_model_that_was_not_made(model):
    with pytest.raises(vf.ConfigError, match=r"Use vf\.Model\(name\).*vf\.Model\.local\(\)"):
        await vf.Env(["q"]).run(model)


async def test_a_run_given_by_its_name_or_to_load():
    run = await vf.Env(["q"], rewards=[lambda: 1]).run(says("a"), name="terse", progress=False)
    with pytest.raises(vf.ConfigError, match="own folder, such as 'runs/baseline'"):
        vf.open_run("terse")
    with pytest.raises(vf.ConfigError, match=r"For a run use vf\.open_run"):
        vf.load(run.path)
