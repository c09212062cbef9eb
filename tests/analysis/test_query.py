import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.support import scripted

BIG = 2**62 + 1
LEVELS = [3, "3", "hard", None, 2.5, "a & b @c", BIG, str(BIG + 1)]
FLAGS = [True, "True", False, None, "false", True, None, False]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    fields = [
        {"level": level, "flag": flag, "tags": ["x", n], "text": str(n), "three": 3}
        for n, (level, flag) in enumerate(zip(LEVELS, FLAGS, strict=True))
    ]
    return scripted([[n % 2] for n in range(len(fields))], fields=fields, output_dir=tmp_path_factory.mktemp("runs"))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ('level == 3 or level == "hard"', [0, 1, 2]),
        ("level == 3 | `level` == 'hard'", [0, 1, 2]),
        ('level in [3, "hard"]', [0, 1, 2]),
        ("level.isin(@wanted)", [0, 1, 2]),
        ("level == @wanted", [0, 1, 2]),
        ("level not in @wanted", [3, 4, 5, 6, 7]),
        ('level == "3"', [0, 1]),
        ("level != 3", [2, 3, 4, 5, 6, 7]),
        ("level < 3 or level.isna()", [3, 4]),
        ("level == None", [3]),
        ("level != level", [3]),
        ("level == level", [0, 1, 2, 4, 5, 6, 7]),
        ("level is not None and level > 100", [6, 7]),
        ('level == 2.5 or level.str.startswith("h")', [2, 4]),
        ('~level.str.contains("a")', [0, 1, 3, 4, 6, 7]),
        ('level >= "b"', [2]),
        ("level == 'a & b @c'", [5]),
        (f"level == {BIG + 1}", [7]),
        ("level.between(2, 3)", [0, 1, 4]),
        ("-1 < level < 3", [4]),
        ("level * 2 == 6", [0, 1]),
        ("text + 1 == 3", [2]),
        ("level == three", [0, 1]),
        ("text == task_idx and reward == 1", [1, 3, 5, 7]),
        ("flag", [0, 1, 5]),
        ("not flag", [2, 3, 4, 6, 7]),
        ("flag == False", [2, 4, 7]),
        ("4 in tags", [4]),
        ("6 < task_idx < Inf", [7]),
        ("tags.str.len() == 2 and reward > reward.mean()", [1, 3, 5, 7]),
        ("abs(reward - 1) < 0.5 and index < 4", [1, 3]),
        ("prompt.str[-1:] == '2' or sqrt(task_idx) == 2", [2, 4]),
        ("prompt.str.contains('K 3', case=False)", [3]),
        ("prompt.isna() == False and -task_idx > -2", [0, 1]),
        ("text.astype('int') > @limit['n']", [6, 7]),
    ],
)
def test_a_query_finds_every_matching_row(run, query, expected):
    wanted, limit = [3, "hard"], {"n": 5}  # noqa: F841
    assert run.filter(query).episodes.task_idx.tolist() == expected


def test_a_view_with_only_text_takes_the_same_query(run):
    assert len(run.filter("task_idx == 2").filter('level == 3 or level == "hard"')) == 1


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("level == tricky", "in quotes"),
        ("level == @gone", "no variable 'gone'"),
        ("`a b` > 1", "no column"),
        ("level ==", "failed"),
        ("not reward", "not True or False"),
        ("reward if flag else 0", "pass a function"),
    ],
)
def test_a_mistaken_query_is_explained(run, query, message):
    with pytest.raises(vf.ConfigError, match=message):
        run.filter(query)


COMPARISONS = st.builds(
    "{} {} {}".format,
    st.sampled_from(["level", "text", "flag", "reward"]),
    st.sampled_from(["==", "!=", "<", ">="]),
    st.sampled_from(["3", "'3'", "'hard'", "1", "None"]),
)


@given(COMPARISONS, COMPARISONS, st.sampled_from([("or", operator.or_), ("&", operator.and_)]))
def test_one_comparison_never_changes_another(run, first, second, connective):
    def found(query):
        return set(run.filter(query).episodes.task_idx)

    assert found(f"{first} {connective[0]} {second}") == connective[1](found(first), found(second))
