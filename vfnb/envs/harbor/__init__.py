"""Local folders in Harbor's task format: an adapter for tasks that bring their own sandbox and tests."""

import re
from pathlib import Path

import vfnb as vf
from vfnb.envs.harbor.spec import Spec, digest, read_spec, refusal
from vfnb.envs.harbor.task import COMPOSE_FILE, HarborConfig, HarborData, HarborTask, HarborTaskWithSolution

_CANARY = re.compile(r"\A(?:\s*(?:<!--.*canary.*-->|#.*canary.*)\n)+", re.IGNORECASE)
_USE_SYSTEM = "pass use_system=True to run it on bubblewrap's system as it is, with nothing built or installed"


def load(
    *,
    path: str | Path | None = None,
    tasks: list[str] | None = None,
    use_system: bool = False,
    reward_key: str = "reward",
    keep_processes: bool = False,
    forward_env: list[str] | None = None,
    ignore: list[str] | None = None,
) -> vf.Env:
    """An agent with a shell works on each task. The reward is what the task's `tests/test.sh` writes.

    Args:
        path: One task's folder, or a folder with tasks anywhere below it.
        tasks: The names of the task folders to load. By default, all.
        use_system: Run under bubblewrap, on this machine's programs, whatever image or Dockerfile a task has.
        reward_key: The entry of `reward.json` that is the reward. The others become metrics.
        keep_processes: Leave the agent's processes running for the tests, as a task that asks for a server needs.
            They could then write the reward themselves.
        forward_env: Variables of this machine that a task may read as `${NAME}`.
        ignore: Keys of `task.toml` to run without, such as "verifier.user".
    """
    config = HarborConfig(reward_key=reward_key, keep_processes=keep_processes, forward_env=forward_env or [])
    loaded = [as_task(folder, config, use_system, ignore or []) for folder in task_folders(path, tasks)]
    agent = {"harness": "bash"} | ({"runtime": "bubblewrap"} if use_system else {})
    return vf.Env(loaded, agent=agent, name="harbor")


def task_folders(path: str | Path | None, names: list[str] | None) -> list[Path]:
    if path is None:
        raise vf.ConfigError('Give the folder of the tasks, as in vf.load("harbor", path="tasks").')
    root = Path(path).expanduser().resolve()
    found = {file.parent for file in root.rglob("task.toml")}
    # A task's own files may include another task.toml.
    folders = sorted(folder for folder in found if found.isdisjoint(folder.parents))
    if not folders:
        raise vf.ConfigError(f"There is no task.toml in or below {root}.")
    if unknown := sorted(set(names or ()) - {folder.name for folder in folders}):
        raise vf.ConfigError(f"There is no task folder called {unknown[0]!r} in {root}.")
    return [folder for folder in folders if names is None or folder.name in names]


def as_task(folder: Path, config: HarborConfig, use_system: bool, ignore: list[str]) -> HarborTask:
    spec = read_spec(folder / "task.toml", ignore)
    for needed in ("instruction.md", "tests/test.sh"):
        if not (folder / needed).is_file():
            raise vf.ConfigError(f"{folder} has no {needed}.")
    if spec.artifacts and not spec.verifier.is_separate:
        raise refusal(folder / "task.toml", "artifacts", "they can go to a separate verifier, but are not downloaded")
    environment, instruction = spec.environment, (folder / "instruction.md").read_text(encoding="utf-8-sig")
    network = environment.network or vf.NetworkPolicy()
    data = HarborData(
        name=str(spec.task.get("name") or folder.name),
        prompt=_CANARY.sub("", instruction).strip(),
        image=image_of(folder, spec, use_system),
        workdir=environment.workdir or usual_workdir(folder, spec, use_system),
        agent_user=None if spec.agent.user is None else str(spec.agent.user),
        resources=environment.resources,
        network=spec.agent.network or network,
        scoring=scoring_of(folder, spec, network, use_system),
        artifacts=[vf.Artifact(source=item.source, exclude=item.exclude, required=False) for item in spec.artifacts],
        timeout=vf.TaskTimeout(setup=environment.build_timeout_sec, agent=spec.agent.timeout_sec),
        digest=digest(folder),
        folder=folder,
        spec=spec,
        **{key: str(spec.metadata[key]) for key in ("category", "difficulty") if key in spec.metadata},
    )
    task = (HarborTaskWithSolution if (folder / "solution/solve.sh").is_file() else HarborTask)(data, config)
    # A missing variable must show before the agent is paid for.
    for table in filter(None, (environment, spec.verifier, spec.verifier.environment)):
        task.variables(table.env)  # type: ignore[attr-defined]
    return task


def image_of(folder: Path, spec: Spec, use_system: bool) -> str | None:
    has_services = (folder / COMPOSE_FILE).is_file()
    if use_system and has_services:
        raise vf.ConfigError(f"{folder} has Compose services, which need Docker. Leave use_system or this task out.")
    if use_system or spec.environment.docker_image:
        return None if use_system else spec.environment.docker_image
    if not has_services and (folder / "environment/Dockerfile").exists():
        raise vf.ConfigError(
            f"{folder} has only a Dockerfile, which vfnb does not build. Run `docker build -t NAME environment` "
            f'there and put docker_image = "NAME" under [environment] in task.toml, or {_USE_SYSTEM}.'
        )
    return None


def usual_workdir(folder: Path, spec: Spec, use_system: bool) -> str | None:
    dockerfile = folder / "environment/Dockerfile"
    text = dockerfile.read_text(encoding="utf-8", errors="replace") if dockerfile.is_file() else ""
    if named := re.findall(r"^WORKDIR\s+(/[\w./-]*)\s*$", text, re.MULTILINE):
        return str(named[-1])
    has_image = spec.environment.docker_image or (folder / COMPOSE_FILE).is_file()
    return None if has_image and not use_system else "/app"


def scoring_of(folder: Path, spec: Spec, network: vf.NetworkPolicy, use_system: bool) -> vf.ScoringPolicy:
    verifier, own = spec.verifier, spec.verifier.environment
    if not verifier.is_separate:
        return vf.ScoringPolicy(network=verifier.network or network)
    has_own_image = own and own.docker_image not in (None, spec.environment.docker_image)
    if not use_system and (has_own_image or (folder / "tests/Dockerfile").exists()):
        raise vf.ConfigError(f"{folder}: the verifier cannot have an image of its own. Leave it out, or {_USE_SYSTEM}.")
    if own is None:
        return vf.ScoringPolicy(mode="isolated", network=verifier.network or network)
    runtime = {name: value for name, value in (*own.resources, ("workdir", own.workdir)) if value}
    network = verifier.network or own.network or vf.NetworkPolicy()
    return vf.ScoringPolicy(mode="isolated", runtime=runtime, network=network)
