"""Compose projects, against a fake docker command. Only the last test uses an engine, where one answers."""

import asyncio
import json
import subprocess
import sys

import psutil
import pytest
import yaml

import vfnb as vf
from tests.support import python_command, says, soon, until
from vfnb.runtimes import compose_file
from vfnb.runtimes.backends import docker
from vfnb.runtimes.deployment import ManagedDeployment

OPEN = vf.NetworkPolicy(allow=["*"])
SHOP = {"services": {"main": {"image": "python"}, "db": {"image": "redis"}}}

# It runs nothing. A project is a file, a container is `project.service`, and script.json says what goes wrong.
FAKE = """
import json, os, sys, time
home, words = os.path.dirname(sys.argv[0]), sys.argv[1:]
def load(name):
    with open(f"{home}/{name}.json") as file:
        return json.load(file)
def save(name, value):
    with open(f"{home}/{name}.tmp", "w") as file:
        json.dump(value, file)
    os.replace(f"{home}/{name}.tmp", f"{home}/{name}.json")
script = load("script")
with open(f"{home}/calls", "a") as file:
    file.write(json.dumps({"words": words, "pid": os.getpid(), "sees_key": "SHOP_KEY" in os.environ}) + "\\n")
def details(container):
    project, name = container.split(".")
    model = load(project)
    networks = {model["networks"][key]["name"] for key in model["services"][name].get("networks", ())}
    return {
        "Id": container,
        "Config": {"Labels": {"com.docker.compose.service": name}, "WorkingDir": ""},
        "State": {"Status": "running", "ExitCode": 0} | script.get("states", {}).get(name, {}),
        "NetworkSettings": {"Networks": dict.fromkeys(networks - set(model.get("cut", ())))},
    }
match words:
    case ["info", *_]:
        podman = {"host": {"cgroupControllers": ["memory", "pids", "cpu"]}}
        print(json.dumps(podman if "podman" in script else dict(MemoryLimit=1, PidsLimit=1, CpuCfsQuota=1)))
    case ["compose", "--project-name", project, *_, path, "config", "--no-consistency", "--format", "json"]:
        model = script.get("resolved") or json.load(open(path))
        for service in model["services"].values():
            if "network_mode" not in service:
                service["networks"] = dict.fromkeys(service.get("networks", ["default"]))
        for key, network in model.setdefault("networks", {"default": {}}).items():
            network |= {"name": f"{project}_{key}", "ipam": {}}
        print(json.dumps(model))
    case ["compose", "--project-name", project, *_, "--file", "-", "up", "--detach"]:
        save(project, json.load(sys.stdin))
        time.sleep(script.get("up_takes", 0))
        sys.exit(script.get("up_says"))
    case ["compose", "--project-name", project, "down", "--volumes", *_]:
        os.remove(f"{home}/{project}.json")
    case ["compose", "--project-name", project, "logs", "--no-color", "--tail", _, *names]:
        print("last words of", *names or ["all"])
    case ["ps", "--all", "--quiet", "--filter", label]:
        project = label.removeprefix("label=com.docker.compose.project=")
        print(*(f"{project}.{name}" for name in load(project)["services"]))
    case ["container", "inspect", *containers]:
        print(json.dumps([details(container) for container in containers]))
    case ["network", change, *_, network, container]:
        model = load(project := container.split(".")[0])
        cut = [name for name in model.get("cut", ()) if name != network]
        save(project, model | {"cut": cut + [network] * (change == "disconnect" and "stuck" not in script)})
    case ["exec", _, "--interactive", *rest]:
        print(os.getpid(), flush=True)
        sys.stdin.read()
        print(rest[rest.index("sh") - 1].split(".")[1], end="")
    case ["exec", *_] | ["stop", *_]:
        pass
    case _:
        sys.exit(f"unknown command: {words}")
"""


class Fake:
    def __init__(self, home):
        self.home = home
        (home / "docker").write_text(f"#!{sys.executable} -IS\n{FAKE}")
        (home / "docker").chmod(0o755)
        self.script()

    def script(self, **events):
        (self.home / "script.json").write_text(json.dumps(events))

    @property
    def projects(self):
        return list(self.home.glob("vfnb-*.json"))

    @property
    def model(self):
        (project,) = self.projects
        return json.loads(project.read_text())

    def calls(self, word):
        lines = (self.home / "calls").read_text().splitlines() if (self.home / "calls").exists() else []
        return [call for call in map(json.loads, lines) if word in call["words"]]


@pytest.fixture
def fake(tmp_path, monkeypatch):
    (home := tmp_path / "bin").mkdir()
    (home / "sh").symlink_to("/bin/sh")
    monkeypatch.setenv("PATH", str(home))
    return Fake(home)


@pytest.fixture
def folder(tmp_path):
    (inner := tmp_path / "task/environment").mkdir(parents=True)
    (tmp_path / "outside").write_text("services: {}")
    (inner / "link").symlink_to(tmp_path / "outside")
    (inner / "up").symlink_to(tmp_path / "task")
    (inner / "plain.env").write_text("# A comment with a $\nA=b\n")
    (inner / "bare.env").write_text("SHOP_KEY\n")
    (inner / "dollar.env").write_text("A=${SHOP_KEY}\n")
    (inner / "plain.yaml").write_text("services: {base: {image: redis}}")
    (inner / "strong.yaml").write_text("services: {base: {image: redis, privileged: true}}")
    return inner.parent


def project(folder, content=SHOP, *, trusted=False, runtime=None, **spec):
    text = content if isinstance(content, str) else json.dumps(content)
    (folder / "environment/docker-compose.yaml").write_text(text)
    return ManagedDeployment(vf.RuntimeConfig(**runtime or {}), vf.ComposeSpec(folder, **spec), trust_compose=trusted)


POWERS = [
    *(
        (f"services: {{db: {{{setting}}}}}", named)
        for setting, named in [
            ("privileged: true", "privileged"),
            ("<<: {privileged: true}", "privileged"),
            ("cap_add: [SYS_ADMIN]", "cap_add"),
            ("devices: [/dev/kvm]", "devices"),
            ("deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}", "devices"),
            *((f"{kind}: host", kind) for kind in ("pid", "ipc", "uts", "cgroup", "userns_mode", "network_mode")),
            ("network_mode: 'container:other'", "network_mode"),
            ("security_opt: [seccomp=unconfined]", "security_opt"),
            ("ports: ['80:80']", "ports"),
            ("extra_hosts: ['h:host-gateway']", "extra_hosts"),
            ("volumes_from: ['container:other']", "volumes_from"),
            ("use_api_socket: true", "use_api_socket"),
            ("provider: {type: program}", "provider"),
            ("post_start: [{command: id, privileged: true}]", "post_start"),
            ("container_name: db", "container_name"),
            ("not_invented_yet: 1", "not_invented_yet"),
            ("x-podman.uidmaps: []", "x-podman"),
            ("labels: [com.docker.compose.project=other]", "labels"),
            *((f"volumes: ['{source}:/x']", "volumes") for source in ("/", ".", "..", "./a", "~", "~/a", "c:/a")),
            ("volumes: [{type: bind, source: data, target: /x}]", "volumes"),
            ("volumes: [{type: volume, source: /etc, target: /x}]", "volumes"),
            ("environment: [SHOP_KEY]", "SHOP_KEY"),
            ("environment: {SHOP_KEY: }", "SHOP_KEY"),
            *((f"command: 'echo {text}'", "SHOP_KEY") for text in ("$SHOP_KEY", "${SHOP_KEY:-a}", "$$$SHOP_KEY")),
            *((f"env_file: {path}", "env_file") for path in ("../../outside", "link", "bare.env", "dollar.env")),
            ("env_file: [{path: up/../outside}]", "env_file"),
            *((f"build: '{path}'", "context") for path in ("../..", "/", "~", "https://example.com/a.git", "git@a:b")),
            ("build: {dockerfile: link}", "dockerfile"),
            ("build: {args: [SHOP_KEY]}", "SHOP_KEY"),
            ("build: {ssh: [default]}", "ssh"),
            ("build: {network: host}", "network"),
            ("build: {additional_contexts: {a: /}}", "additional_contexts"),
            ("build: ., image: python", "replaces"),
            ("extends: {file: ../../outside, service: base}", "extends"),
            ("extends: {file: strong.yaml, service: base}", "privileged"),
        ]
    ),
    ("volumes: {data: {driver_opts: {o: bind, device: /}}}", "driver_opts"),
    ("volumes: {data: {external: true}}", "external"),
    ("volumes: {data: {name: other}}", "name"),
    ("networks: {default: {external: true}}", "external"),
    ("networks: {default: {name: host}}", "name"),
    ("networks: {default: {driver: macvlan}}", "driver"),
    ("secrets: {a: {file: ../../outside}}", "outside"),
    ("secrets: {a: {environment: SHOP_KEY}}", "environment"),
    ("configs: {a: {file: link}}", "outside"),
    ("include: [../../outside]", "outside"),
    ("include: ['oci://example.com/a']", "include"),
    ("include: [{path: strong.yaml}]", "privileged"),
    ("include: [{path: plain.yaml, project_directory: /}]", "project_directory"),
    ("x-loop: &a [*a]", "too large"),
]


def test_power_over_the_host_is_refused_unless_trusted(fake, folder):
    for text, named in POWERS:
        with pytest.raises(vf.ConfigError, match="trust_compose") as caught:
            project(folder, text).check(OPEN)
        assert named in str(caught.value).partition(".yaml: ")[2], text
        project(folder, text, trusted=True).check(OPEN)
    assert not fake.calls("compose")


ORDINARY = """
x-quiet: &quiet {restart: "no"}
include: [plain.yaml]
services:
  main:
    <<: *quiet
    build: {context: .., dockerfile: environment/Dockerfile, args: [A=b]}
    command: sh -c "echo $$HOME costs 5 $$"
    depends_on: {db: {condition: service_healthy}}
  db:
    extends: {file: plain.yaml, service: base}
    env_file: plain.env
    environment: {EMPTY: ""}
    volumes: [data:/data:ro, /scratch, {type: tmpfs, target: /run}]
    healthcheck: {test: "true"}
    deploy: {resources: {limits: {memory: 1G}}}
    networks: {default: {aliases: [store]}}
    secrets: [word]
volumes: {data: }
secrets: {word: {file: plain.env}}
"""


def test_an_ordinary_file_needs_no_trust(fake, folder):
    assert project(folder, ORDINARY).check(None) is None


@pytest.mark.parametrize(
    ("settings", "policy", "complaint"),
    [
        ({"file": "absent.yaml"}, None, "no Compose file"),
        ({"content": "services: ["}, None, "Could not read"),
        ({"content": "- a"}, None, "not a Compose file"),
        ({"content": "services: [a]"}, None, "should be a mapping"),
        ({"workspace": "mian"}, None, r"no service 'mian'.*main"),
        ({"ready_timeout": 0}, None, "ready_timeout"),
        ({"runtime": {"type": "subprocess"}}, None, 'needs runtime="docker"'),
        ({"runtime": {"disk": 5}}, None, "disk is set in the file"),
        ({}, {"allow": ["example.com"]}, "list of hosts"),
        ({"runtime": {"block": ["example.com"]}}, {"allow": ["*"]}, "list of hosts"),
        ({"content": "services: {main: {network_mode: host}}", "trusted": True}, None, "cannot be closed"),
        ({"content": "networks: {a: {external: true}}", "trusted": True}, None, "cannot be closed"),
    ],
)
def test_what_cannot_work_is_refused(fake, folder, settings, policy, complaint):
    with pytest.raises(vf.ConfigError, match=complaint):
        project(folder, **settings).check(policy and vf.NetworkPolicy(**policy))


@pytest.mark.parametrize(
    ("given", "dropped", "added"),
    [
        ([], ["NET_RAW"], None),
        (["all"], ["NET_RAW", "all"], ["KILL"]),
        (["CHOWN", "CAP_KILL"], ["CHOWN", "NET_RAW"], None),
    ],
)
def test_root_can_always_end_another_users_commands(given, dropped, added):
    service = {"user": "1000", "cap_drop": given}
    compose_file.apply_limits({"services": {"main": service}}, "main", vf.RuntimeConfig(), is_trusted=False)
    assert (service["cap_drop"], service.get("cap_add")) == (dropped, added)


def test_podman_is_taken_only_with_an_open_network(fake, folder):
    fake.script(podman=True)
    project(folder).check(OPEN)
    with pytest.raises(vf.ConfigError, match=r"podman.*cannot be closed"):
        project(folder).check(None)


@pytest.mark.slow
async def test_what_compose_resolves_is_checked_again_and_it_sees_no_variables(fake, folder, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "secret")
    fake.script(resolved={"services": {"main": {"image": "python", "privileged": True}}})
    with pytest.raises(vf.ConfigError, match="privileged"):
        await project(folder).start()
    assert [call["sees_key"] for call in fake.calls("config")] == [False]
    assert not fake.calls("up")


@pytest.mark.slow
async def test_a_project_from_start_to_stop(fake, folder):
    (folder / "environment/Dockerfile").write_text("FROM python")
    services = {"db": {"image": "redis", "deploy": {"resources": {"limits": {"memory": "5000000"}}}}, "job": {}}
    fake.script(states={"job": {"Status": "exited"}})
    boxes = project(folder, {"services": services}, runtime={"memory": 1})
    await boxes.start()
    try:
        model, name = fake.model, fake.projects[0].stem
        main, db = model["services"]["main"], model["services"]["db"]
        assert (main["build"], main["command"][0]) == ({"context": str(folder / "environment")}, "tail")
        assert (main["mem_limit"], db["mem_limit"], db["deploy"]) == (2**30, "5000000", {"resources": {}})
        assert (main["memswap_limit"], db["memswap_limit"]) == (2**30, "5000000")
        assert db["security_opt"] == ["no-new-privileges:true"]
        assert model["networks"]["default"]["internal"]
        assert (sorted(boxes.services), boxes.target("main")) == (["db", "job"], boxes.workspace)

        await boxes.set_network(None)
        assert sorted(fake.model["cut"]) == [f"{name}_vfnb-out-{service}" for service in ("db", "job", "main")]
        await boxes.set_network(OPEN)
        assert fake.model["cut"] == []

        await boxes.stop_workspace()
        assert [call["words"][-1] for call in fake.calls("stop")] == [f"{name}.main"]
        assert (await boxes.target("db").run(["hostname"])).stdout == "db"
        fake.script(states={"db": {"Status": "exited", "ExitCode": 137}})
        with pytest.raises(vf.SandboxError, match=r"(?s)'db' exited with 137.*last words of db"):
            await boxes.require_services()
    finally:
        await boxes.stop()
    assert not fake.projects


@pytest.mark.slow
async def test_each_attempt_of_a_run_gets_a_project(fake, folder):
    project(folder)

    class Shop(vf.Task):
        def deployment_spec(self):
            return vf.ComposeSpec(folder)

        @vf.reward
        async def reaches(self, runtime, deployment):
            return [(await box.run(["hostname"])).stdout for box in (runtime, deployment.target("db"))] == [
                "main",
                "db",
            ]

    run = await vf.Env([Shop(vf.TaskData(prompt="Go."))]).run(says("ok"), rollouts=2, progress=False)
    assert run.episodes.reward.tolist() == [1, 1]
    assert len({call["words"][2] for call in fake.calls("up")}) == 2
    assert not fake.projects


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ({"up_says": "no such image"}, r"no such image.*last words of all"),
        ({"states": {"db": {"Status": "exited", "ExitCode": 3}}}, r"'db' exited with 3.*last words of db"),
        ({"states": {"main": {"Status": "exited"}}}, "'main' exited with 0"),
        ({"states": {"db": {"Health": {"Status": "unhealthy"}}}}, r"fails its health check.*last words of db"),
        ({"states": {"db": {"Health": {"Status": "starting"}}}}, r"'db' was not ready.*last words of db"),
    ],
)
async def test_a_failed_start_says_why_and_leaves_nothing(fake, folder, script, complaint):
    fake.script(**script)
    with pytest.raises(vf.SandboxError, match=f"(?s){complaint}"):
        await project(folder, ready_timeout=1e-6).start()
    assert not fake.projects


@pytest.mark.slow
async def test_a_network_that_stays_connected_is_an_error(fake, folder):
    fake.script(stuck=True)
    await (boxes := project(folder)).start()
    with pytest.raises(vf.SandboxError, match="still on the network"):
        await boxes.set_network(None)
    await boxes.stop()


@pytest.mark.slow
async def test_a_project_that_could_not_be_removed_is_reported(fake, folder):
    await (boxes := project(folder)).start()
    fake.projects[0].unlink()
    with pytest.warns(UserWarning, match="compose --project-name vfnb-.* down"):
        await boxes.stop()


def has_ended(call):
    try:
        return psutil.Process(call["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
async def test_a_cancel_during_up_leaves_nothing(fake, folder):
    fake.script(up_takes=600)
    starting = asyncio.create_task(project(folder).start())
    await soon(lambda: fake.projects)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    await soon(lambda: not fake.projects and has_ended(fake.calls("up")[0]))


@pytest.mark.slow
def test_nothing_outlives_a_killed_process(fake, folder):
    project(folder)
    fake.script(up_takes=600)
    source = f"""
        import asyncio, vfnb as vf
        from vfnb.runtimes.deployment import ManagedDeployment
        asyncio.run(ManagedDeployment(vf.RuntimeConfig(), vf.ComposeSpec({str(folder)!r})).start())
    """
    with subprocess.Popen(python_command(source)) as host:
        try:
            until(lambda: fake.projects, 120)
        finally:
            host.kill()
    until(lambda: not fake.projects and has_ended(fake.calls("up")[0]))


@pytest.mark.slow
@pytest.mark.parametrize("scoring", ["shared", "isolated"])
async def test_against_a_real_engine(folder, scoring):
    if problem := docker.problem():
        pytest.skip(problem)
    fetch = "import urllib.request as r; r.urlopen('http://{}:8000/{}', timeout=20)"
    site = {
        "image": docker.DEFAULT_IMAGE,
        "command": ["sh", "-c", "mkdir /site; cd /site; touch paid; exec python3 -m http.server 2> /log"],
        "healthcheck": {"test": ["CMD", "python3", "-c", fetch.format("127.0.0.1", "")], "interval": "1s"},
    }
    project(folder, yaml.safe_dump({"services": {"site": site}}))
    is_podman = docker.find_engine().is_podman

    class Visit(vf.Task[vf.SandboxData]):
        def deployment_spec(self):
            return vf.ComposeSpec(folder)

        async def solve(self, runtime):
            routes = (await runtime.run(["cat", "/proc/net/route"])).stdout.splitlines()[1:]
            assert is_podman or all(route.split()[1] != "00000000" for route in routes)
            assert (await runtime.run(["python3", "-c", fetch.format("site", "paid")])).exit_code == 0

        async def finalize_services(self, trace, targets):
            trace.info["log"] = (await targets["site"].read("/log")).decode()

        @vf.reward
        async def visited(self, trace, deployment):
            return "/paid" in (trace.info.get("log") or (await deployment.target("site").read("/log")).decode())

    data = vf.SandboxData(prompt="Visit.", scoring=scoring, network=OPEN if is_podman else None)
    assert (await vf.Env([Visit(data)], agent={"runtime": "docker"}).validate()).ok
