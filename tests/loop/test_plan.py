import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_loop_plugin.loop.plan import Between, Loop, Plan, Visit

TWICE = {"start": 2, "end": 6, "eval_count": 2}
BAD_SCALES = (-0.5, 11, 10**400, float("nan"), "0.5", True, None, [0.5])


def test_the_published_plan():
    plan = Plan.parse({"start": 4, "end": 28, "eval_count": 2}, 32)
    assert plan.visits == tuple(v if v <= 27 else v - 24 for v in range(56))
    assert str(plan) == "56 visits of 32 stored layers: 0-3, (4-27) x2, 28-31"


def test_slices_may_overlap_skip_and_go_back():
    plan = Plan.parse({"slices": [[3, 5], [0, 1], [3, 4]]}, 6)
    assert plan.visits == (3, 4, 0, 3)
    assert str(plan) == "4 visits of 6 stored layers (3 skipped): 3-4, 0, 3"


def test_a_range_scales_the_passes_after_its_first():
    plan = Plan.parse({"start": 1, "end": 3, "eval_count": 3, "scale": 0.5}, 4)
    assert [visit.scale for visit in plan.steps] == [1, 1, 1, 0.5, 0.5, 0.5, 0.5, 1]
    assert plan.order == "0, 1-2, (1-2@0.5) x2, 3"
    assert plan.within(range(2, 4)).order == "2, (2@0.5) x2, 3"
    assert plan == Plan.parse({"slices": [[0, 1], [1, 3, 1], *[[1, 3, 0.5]] * 2, [3, 4]]}, 4)


def test_steps_know_their_pass_and_what_runs_between_passes():
    slices = (range(1), range(1, 3), range(1, 3), range(2, 4))
    first, second = [Visit(1, 0), Visit(2, 0)], [Visit(1, 1), Visit(2, 1)]
    visits = (Visit(0, 0), *first, *second, Visit(2, 2), Visit(3, 0))
    assert Plan(4, slices).steps == visits
    assert Plan(4, slices, runs_between_passes=True).steps == (*visits[:3], Between(1), *visits[3:])


@pytest.mark.parametrize(
    ("slices", "loop"),
    [
        ([[0, 4], [2, 6]], Loop(2, 2, 2)),
        ([[0, 3], [1, 3], [1, 3], [5, 6]], Loop(1, 2, 3)),
        ([[0, 2], [4, 6]], Loop(0, 4, 1)),
        ([[0, 2], [1, 4], [3, 6]], None),  # two ranges
        ([[0, 4], [1, 3], [4, 6]], None),  # layer 3 runs between the passes
        ([[0, 4], [1, 4], [1, 2]], None),  # the last pass is cut short
    ],
)
def test_a_plan_finds_its_one_repeated_range(slices, loop):
    assert Plan.parse({"slices": slices}, 6).loop == loop


@given(st.data())
def test_a_repeated_range_is_its_slices(data):
    layers = data.draw(st.integers(1, 40))
    start = data.draw(st.integers(0, layers - 1))
    end, passes = data.draw(st.integers(start + 1, layers)), data.draw(st.integers(1, 9))
    slices = [[0, end], *[[start, end]] * (passes - 1)] + [[end, layers]] * (end < layers)
    repeated = Plan.parse({"start": start, "end": end, "eval_count": passes}, layers)
    assert repeated.visits == Plan.parse({"slices": slices}, layers).visits


@pytest.mark.parametrize(
    "settings", [{"start": 0, "end": 1, "eval_count": 1017}, {"slices": [[0, 8]] * 128}]
)
def test_the_limit_of_visits_can_be_reached(settings):
    assert len(Plan.parse(settings, 8).visits) == 1024


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([2, 6, 2], r"loop_settings is \[2, 6, 2\]. Set it to a JSON object"),
        ({"end": 6, "eval_count": 2}, "start is missing"),
        ({"start": -1, "end": 6, "eval_count": 2}, "start is -1. .* from 0 to 7"),
        ({"start": 2.0, "end": 6, "eval_count": 2}, "start is 2.0"),
        ({"start": 2, "end": 2, "eval_count": 2}, "end is 2. .* from 3 to 8"),
        ({"start": 2, "end": 9, "eval_count": 2}, "end is 9"),
        ({"start": 2, "end": 6, "eval_count": 0}, "eval_count is 0"),
        ({"start": 2, "end": 6, "eval_count": True}, "eval_count is True"),
        ({"start": 2, "end": 6, "eval_count": "2"}, "eval_count is '2'"),
        ({"start": 0, "end": 1, "eval_count": 1018}, "at most 1024 visits"),
        ({"start": 0, "end": 1, "eval_count": 10**5000}, "over 30 digits.*1024 visits"),
        ({"start": 2, "end": 6, "eval_cnt": 2}, "'eval_cnt' .* Did you mean 'eval_count'"),
        ({"slices": []}, r"slices is \[\]"),
        ({"slices": [0, 4]}, r"slices\[0\] is 0"),
        ({"slices": [[0, 4], [4, 9]]}, r"slices\[1\] is \[4, 9\]"),
        ({"slices": [[4, 4]]}, r"slices\[0\] is \[4, 4\]"),
        ({"slices": [[0, 4, 1, 1]]}, r"slices\[0\] is \[0, 4, 1, 1\]"),
        *(({"slices": [[0, 4, s]]}, "the scale, to a number from 0 to 10") for s in BAD_SCALES),
        *((TWICE | {"scale": s}, "scale is .* a number from 0 to 10") for s in BAD_SCALES),
        (TWICE | {"scales": 0.5}, "Did you mean 'scale'"),
        ({"slices": [[0, 8]], "scale": 0.5}, "scale is 0.5. A slice takes"),
        ({"slices": [[0, 8]] * 10**6}, "at most 1024 visits"),
        ({"slices": [[0, 8]], "eval_count": 2}, "eval_count is 2. Give either slices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings_name_the_field_and_its_value(settings, message):
    with pytest.raises(ValueError, match=message):
        Plan.parse(settings, 8)
