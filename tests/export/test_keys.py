"""No key is written into a package."""

import collections
import os
import runpy
import types
from pathlib import Path

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.export.exporting import all_text, assert_same_scores, export_incomplete, scores
from vfnb.engine.source import literal, shifted
from vfnb.export.keys import looks_secret

SEARCH_API_KEY = "plain-words"
SIGNING_SECRET = b"b7f3a91c44de0871"
SETTINGS = {"url": "postgres://ann:hunter22@127.0.0.1/db", "note": "use sk-abcdefghij0123456789klmn here"}
STOP_TOKEN = "<|end|>"


def uses_keys(reply):
    # The old one was sk-zyxwvutsrq9876543210ponm
    headers = {"X-Team": "team-in-the-code"}
    line = f"Bearer sk-abcdefghij0123456789klmn for {reply}"
    return len(SEARCH_API_KEY + SETTINGS["url"] + SETTINGS["note"] + headers["X-Team"] + line + STOP_TOKEN) + len(
        SIGNING_SECRET
    )


@pytest.mark.slow
def test_keys_are_read_from_variables_that_the_report_names(serve, monkeypatch):
    endpoint = serve(lambda body: "GRADE: C")
    monkeypatch.setenv("JUDGE_KEY", "judge-key-from-a-variable")
    model = vf.Model("m", base_url=endpoint.url, api_key=os.environ["JUDGE_KEY"], headers={"X-Org": "org-value"})
    env = vf.Env(["?"], rewards=[uses_keys, vf.Judge(model, "{reply}")])
    export = env.export("keyed")
    assert export.ok, export

    values = {
        "JUDGE_KEY": "judge-key-from-a-variable",
        "KEYED_X_ORG": "org-value",
        "KEYED_SEARCH_API_KEY": "plain-words",
        "KEYED_SIGNING_SECRET": "b7f3a91c44de0871",
        "KEYED_URL": "ann:hunter22",
        "KEYED_NOTE": "sk-abcdefghij0123456789klmn",
        "KEYED_X_TEAM": "team-in-the-code",
    }
    assert export.variables.keys() == values.keys()
    written = all_text(export) + repr(export) + export._repr_html_()
    assert not [value for value in [*values.values(), "sk-zyxwvutsrq9876543210ponm"] if value in written]
    assert all(name in (export.path / "README.md").read_text() for name in values) and "<|end|>" in written

    with pytest.raises(vf.ConfigError, match=r"not set: .*KEYED_SEARCH_API_KEY \(the value of.*KEYED_X_TEAM"):
        vf.load(export.path)
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    assert_same_scores(scores(vf.load(export.path)), scores(env))
    sent = {(headers["Authorization"], headers["X-Org"]) for headers in endpoint.headers}
    assert sent == {("Bearer judge-key-from-a-variable", "org-value")} and endpoint.requests == 2


def test_a_variable_that_the_users_own_line_reads_is_named_when_it_is_not_set(no_fresh_process, monkeypatch):
    monkeypatch.setenv("SHOP_REGION", "north")
    Path("script.py").write_text('import os\nREGION = os.environ["SHOP_REGION"]\ndef far(reply): return len(REGION)')
    export = vf.Env(["?"], rewards=[runpy.run_path(os.path.abspath("script.py"), None, "__main__")["far"]]).export(
        "far"
    )
    monkeypatch.delenv("SHOP_REGION")
    with pytest.raises(vf.ConfigError, match="far needs environment variables that are not set: SHOP_REGION"):
        vf.load(export.path)


Account = collections.namedtuple("Account", "user token")


@pytest.mark.parametrize(
    ("held", "is_carried"),
    [
        (Account("ann", "a81f0c9e77d24b"), True),
        ([Account(f"user {number}", "a81f0c9e77d24b") for number in range(200)], True),
        (types.SimpleNamespace(token="a81f0c9e77d24b"), False),
        (types.SimpleNamespace(headers={"X-Team": "a81f0c9e77d24b"}), False),
        (pydantic.SecretStr("a81f0c9e77d24b"), False),
    ],
    ids=["call", "large", "attribute", "header", "secret-str"],
)
@pytest.mark.filterwarnings("ignore:The export to")
def test_a_key_inside_an_object_becomes_a_variable_or_keeps_it_from_being_pickled(held, is_carried, no_fresh_process):
    export = vf.Env(["?"], rewards=[lambda reply: bool(held)]).export("objects")
    assert "a81f0c9e77d24b" not in all_text(export)
    assert (export.ok, bool(export.variables), "may hold a key" in repr(export)) == (
        is_carried,
        is_carried,
        not is_carried,
    )


SERVICE_TOKEN = "a1" * 40


def test_a_long_key_keeps_its_name_where_a_closure_holds_it_under_another(no_fresh_process):
    held = SERVICE_TOKEN
    export = vf.Env(["?"], rewards=[lambda reply: len(held)]).export("enclosed")
    assert list(export.variables) == ["ENCLOSED_SERVICE_TOKEN"] and SERVICE_TOKEN not in all_text(export)


def reads_a_key_file(reply):
    return len(Path("service.json").read_text())


def test_a_data_file_that_holds_a_key_is_left_out_and_named(no_fresh_process):
    Path("service.json").write_text('{"api_key": "in-a-data-file"}')
    export = export_incomplete(vf.Env(["?"], rewards=[reads_a_key_file]), "key-file")
    assert "service.json was left out" in export.problems[0] and "in-a-data-file" not in all_text(export)


@pytest.mark.slow
def test_keys_in_tasks_and_in_an_mcp_servers_settings_are_not_written(forked_check):
    pytest.importorskip("mcp")
    servers = [
        vf.MCPServer("http://127.0.0.1:9/private-path", headers={"X-Id": "header-id"}),
        vf.MCPServer(["serve-things", "--token", "flag-value"], env={"MODE": "env-value"}),
    ]
    rows = [{"prompt": "?", "api_key": "column-value", "password": "swordfish"}]
    export = vf.Env(rows, rewards=[lambda reply: 1], tools=servers).export("server-keys")
    written = all_text(export)
    assert export.ok and len(export.variables) == 5 and "swordfish" in written
    assert not [
        text for text in ("private-path", "header-id", "flag-value", "env-value", "column-value") if text in written
    ]


@pytest.mark.parametrize(
    ("name", "value", "verdict"),
    [
        ("OPENAI_API_KEY", "x", True),
        ("db_password", "two words", True),
        ("Authorization", "Bearer abc", True),
        ("TOKEN", "a81f0c9e77d24b", True),
        ("SECRET_WORD", "a81f0c9e77d24b", False),
        ("ANSWER_KEY", "ABCDABCDABCDAB", False),
        ("STOP_TOKEN", "<|im_end|>", False),
        ("api_key_var", "MY_KEY", False),
    ],
)
def test_a_constant_looks_secret_by_its_name_and_value(name, value, verdict):
    assert looks_secret(name, value) is verdict


@given(st.text(st.sampled_from("ab \n\t\r\\\"'#{é\u2028"), max_size=300) | st.floats(allow_nan=False) | st.binary())
def test_a_literal_gives_its_value_back_at_any_indentation(value):
    namespace = {}
    exec(f"if True:\n{shifted(f'value = {literal(value)}', 4)}", namespace)
    assert namespace["value"] == value and type(namespace["value"]) is type(value)
