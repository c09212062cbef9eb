"""The main job, with nothing but the core dependencies. Run it as a script, in an empty folder."""

import runpy
from importlib import resources
from pathlib import Path

import vfnb as vf


def brief(reply):
    return len(reply) < 2


def main():
    # By its path, since the checkout must not be importable.
    endpoint = runpy.run_path(str(Path(__file__).with_name("endpoint.py")))["Endpoint"]()
    Path("sums.csv").write_text("question,answer\nWhat is 2 + 2?,4\nWhat is 7 + 5?,12\nWhat is 1 + 1?,3\n")
    env, model = vf.Env("sums.csv", rewards=[vf.graders.number]), vf.Model("m", base_url=endpoint.url)

    vf.wait(env.run(model, n=2, rollouts=2, name="sums"))
    run = vf.wait(env.run(model, rollouts=2, name="sums", resume=True))
    assert (vf.open_run(run.path).episodes.reward.tolist(), len(endpoint.bodies)) == ([1, 1, 1, 1, 0, 0], 6)
    rescored = vf.wait(env.replay(run, rewards=[brief]))
    assert (vf.compare(run, rescored).wins, len(endpoint.bodies)) == (1, 6)

    run.plot().figure.savefig("rewards.png")
    assert all("customElements" in item.explore()._repr_html_() for item in (run, env.tasks))
    assert "What is 2 + 2?" in run.export("report.html").read_text(encoding="utf-8")
    assert (resources.files("vfnb") / "py.typed").is_file()
    assert vf.load("trivia").tasks[0].data.prompt
    endpoint.close()


if __name__ == "__main__":
    main()
