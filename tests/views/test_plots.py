import io
import random

import matplotlib.pyplot as plt
import pytest
from matplotlib.text import Text

import vfnb as vf
from tests.analysis.flows import duel
from tests.support import scripted

KINDS = {
    "distribution": lambda run, **options: run.plot(**options),
    "by": lambda run, **options: run.plot.by("prompt", **options),
    "against": lambda run, **options: run.plot.against(run, **options),
} | {
    kind: lambda run, kind=kind, **options: getattr(run.plot, kind)(**options)
    for kind in ("components", "heatmap", "pass_at", "length", "stops", "timing")
}
SPLIT_BY_ROLE = ("distribution", "components", "length", "stops", "timing")


def words(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)
    return " | ".join(text.get_text() for text in ax.figure.findobj(Text))


def bars(ax):
    return [(round(bar.get_center()[0], 6), bar.get_height()) for bar in ax.containers[0]]


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_every_plot_draws_on_the_axes_given_whatever_the_run(kind):
    full = scripted([[1, 0], [None, "fail"], [-3.5, "drop"]])
    for run in (full, scripted([[1]]), scripted([[None]]), full.filter("reward > 9")):
        _, ax = plt.subplots()
        assert KINDS[kind](run, ax=ax) is ax
        assert "nan" not in words(ax).lower()
    assert len(plt.get_fignums()) == 4


def test_binary_rewards_are_two_bars_with_the_mean_its_interval_and_what_was_left_out():
    ax = scripted([[1, 1], [1, 0], [None, "fail"]]).plot()
    assert bars(ax) == [(0, 1), (1, 3)]
    assert (ax.lines[0].get_xdata()[0], "95% interval" in words(ax)) == (0.75, True)
    assert "left out: 1 unscored, 1 failed" in words(ax)


def test_a_few_values_get_a_bar_each_and_so_do_those_of_an_even_grid():
    assert bars(scripted([[0, 0.1 + 0.2, 0.3, 1]]).plot()) == [(0, 1), (0.3, 2), (1, 1)]
    assert bars(scripted([[step / 20 for step in range(21)]]).plot()) == [(step / 20, 1) for step in range(21)]


def test_continuous_rewards_are_a_histogram_that_holds_every_episode():
    dice = random.Random(0)
    run = scripted([[dice.gauss(0, 1) for _ in range(400)]])
    assert (len(bars(run.plot())), sum(height for _, height in bars(run.plot())), len(bars(run.plot(bins=5)))) == (
        20,
        400,
        5,
    )


def test_the_plots_show_the_statistics():
    rewards = [[{"a": a, "b": 0.25} for a in group] for group in ([0, 0, 1], [1, 1, 1], [0, 0, 0])]
    run = scripted(rewards, fields=[{"level": level} for level in "xyx"])
    assert [bar.get_width() for bar in run.plot.components().containers[0]] == pytest.approx([4 / 9, 0.25])
    assert [bar.get_width() for bar in run.plot.by("level", reward="a").containers[0]] == pytest.approx([1 / 6, 1])
    assert run.plot.heatmap(reward="a").images[0].get_array().T.tolist() == [[1, 1, 1], [0, 0, 1], [0, 0, 0]]
    any_right, all_right = run.plot.pass_at().lines
    assert list(any_right.get_ydata()) == [run.pass_at(k) for k in (1, 2, 3)]
    assert list(all_right.get_ydata()) == [run.pass_all(k) for k in (1, 2, 3)]
    assert [length for length, _ in run.plot.length().collections[0].get_offsets()] == list(
        run.episodes.reply.str.len()
    )
    assert "the model finished" in words(run.plot.stops())
    assert "9 (100%)" in words(run.plot.stops())
    assert "model calls" in words(run.plot.timing())


def test_dollars_in_a_label_are_not_parsed():
    broken = r"$\nonsense{$"
    run = scripted([[{broken: 1}]], fields=[{"level": broken}], name=r"$a^^b$")
    for ax in (
        run.plot(reward=broken),
        run.plot.components(),
        run.plot.by("level"),
        run.plot.heatmap(reward=broken),
        run.plot.against(run),
    ):
        assert r"\$" in words(ax)


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("kind", SPLIT_BY_ROLE)
def test_a_plot_by_role_names_each_role(kind):
    run = duel()
    text = words(KINDS[kind](run, by="agent"))
    assert ("left: " in text, "right: " in text, "nan" in text.lower()) == (True, True, False)
    assert "left: " not in words(KINDS[kind](run.filter("reward > 9"), by="agent"))
    with pytest.raises(vf.ConfigError, match=r"run.plot.by\('level'\)"):
        KINDS[kind](run, by="level")


def test_plots_by_role_show_each_roles_own_figures():
    run = duel()
    left, right = run.plot(by="agent").containers
    assert [sorted(bar.get_height() for bar in role) for role in (left, right)] == [[1, 3], [1, 3]]
    assert [bar.get_width() for bar in run.plot.by("agent").containers[0]][1:] == [0.75, 0.25]
    assert "no rewards" in words(run.plot.by("agent"))
    assert [label.get_text() for label in run.plot.components(by="agent").get_yticklabels()] == [
        "left: won",
        "right: won",
    ]
    assert "referee: the model finished" in words(run.plot.stops(by="agent"))


async def test_plots_average_repeats():
    flips = iter([1, 0, 1, 1])
    env = vf.Env(["unrelated"], rewards=[lambda: next(flips)])
    run = await env.replay(scripted([[0], [0]]), repeats=2, concurrency=1)
    assert bars(run.plot()) == [(0.5, 1), (1, 1)]
    assert run.plot.heatmap().images[0].get_array().tolist() == [[1, 0.5]]
    assert ["2 (100%)" in words(run.plot.stops()), "not run" in words(run.plot())] == [True, False]


@pytest.mark.parametrize("spell", [int, str, "step {}".format, lambda n: f"2024-{1 + n // 20:02}-{1 + n % 20:02}"])
def test_every_value_of_an_ordered_field_is_drawn_in_order(spell):
    order = list(range(40))[::-1]
    fields = [*({"step": spell(n)} for n in order), {"step": "unknown"}, {}]
    ax = scripted([*([n / 40] for n in order), [0.25], [0.75]], fields=fields).plot.by("step")
    assert ax.lines[0].get_xydata().tolist() == [[n, n / 40] for n in range(40)]
    assert "unknown 0.250, (none) 0.750" in " ".join(words(ax).split())


def test_a_field_with_no_order_says_how_many_values_are_left_out():
    run = scripted([[1]] * 30, fields=[{"topic": "a" * n} for n in range(1, 31)])
    assert "the 25 largest of 30 groups" in words(run.plot.by("topic"))
