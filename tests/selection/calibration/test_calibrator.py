"""From timings, failures and settings to a plan, and what the store keeps between starts."""

import json
import os
import random
import signal

import pytest
import torch

from tests.selection.calibration.fakes import TOKEN_COUNTS, FakeFeature, calibrate
from vllm_weft import settings
from vllm_weft.report.records import Tokens
from vllm_weft.selection.calibration.plan_file import load_pinned_plan
from vllm_weft.selection.calibration.store import Crash, Store
from vllm_weft.selection.calibration.task import Task

TWO_SHAPES = {"a": {"default": [2, 2, 0.5, 0.5]}, "b": {"default": [0.7, 0.8, 0.9, 0.9]}}


def get_selection(plan, shape="a", name="fake"):
    return plan.get_shape_plan(name, shape).selection


@pytest.mark.parametrize(
    ("speedups", "options", "expected"),
    [
        ([2, 2, 2, 2], {}, Tokens(1)),
        ([1.2, 0.68, 0.68, 0.68], {}, Tokens(1, 1)),
        ([0.9, 1, 1.2, 1.3], {}, Tokens(4)),
        ([1.2, 1, 1.2, 1], {}, Tokens(1, 4)),
        ([1, 1, 1.005, 1], {}, "it measured 1.00x of vLLM's speed, for a"),
        ([0.5, 0.6, 0.7, 0.9], {}, "it measured 0.50x to 0.90x of vLLM's speed, for a"),
        ([0.9, 1.05, 1.09, 1.4], {"min_speedup": 1.1}, Tokens(8)),
        ([1.5, 1.2, 1, 0.9], {"supports_ranges": False}, Tokens(1)),
        (
            [1.1, 1, 0.8, 0.9],
            {"supports_ranges": False},
            "it measured 0.80x to 1.10x of vLLM's speed, for a",
        ),
    ],
)
def test_range_follows_the_timings(tmp_path, speedups, options, expected):
    plan = calibrate(tmp_path, FakeFeature(speedups={"a": {"default": speedups}}, **options))

    assert get_selection(plan) == expected
    assert plan.is_enabled("fake") == isinstance(expected, Tokens)


def test_range_starts_and_ends_with_a_win_and_gains_in_total(tmp_path):
    rng = random.Random(0)
    table = {str(i): {"default": rng.choices([0.5, 0.9, 1, 1.1, 2], k=4)} for i in range(60)}

    plan = calibrate(tmp_path, FakeFeature(speedups=table))

    for shape, variants in table.items():
        tokens, speedups = get_selection(plan, shape), variants["default"]
        assert isinstance(tokens, Tokens) == (max(speedups) > 1)
        if isinstance(tokens, Tokens):
            pairs = zip(TOKEN_COUNTS, speedups, strict=True)
            inside = torch.tensor([x for n, x in pairs if tokens.covers(Tokens(n, n))])
            assert min(inside[0], inside[-1]) > 1 and inside.prod() >= max(speedups) - 1e-3


@pytest.mark.parametrize(("speedup", "expected"), [(1.21, "default"), (1.3, "other"), (9, "other")])
def test_alternative_needs_a_clear_gain_and_a_correct_result(tmp_path, speedup, expected):
    variants = {"default": [1.2] * 4, "wrong": [99] * 4, "other": [speedup] * 4}
    feature = FakeFeature(speedups={"a": variants}, kernel=lambda x, _, v: x * (1 + (v == "wrong")))

    plan = calibrate(tmp_path, feature)

    assert plan.get_shape_plan("fake", "a").variant == feature.variants["a"] == expected


@pytest.mark.parametrize("mode", ["auto", "untimed", "forced", "pinned"])
@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (
            lambda x, shape, _: x * (1.1 if shape == "b" else 1),
            "differs from the reference by 10.0%",
        ),
        (lambda x, shape, _: x if shape == "a" else 1 / 0, "(ZeroDivisionError: division by zero)"),
    ],
)
def test_failure_on_one_shape_turns_the_feature_off(tmp_path, monkeypatch, mode, kernel, cause):
    speedups = {key: {"default": [2] * 4} for key in "ab"}
    if mode == "pinned":
        calibrate(tmp_path / "other", FakeFeature(speedups=speedups))
        monkeypatch.setenv(settings.PLAN.name, str(tmp_path / "other" / "plan.json"))
    elif mode == "forced":
        monkeypatch.setenv(settings.PASSES.name, "+fake")
    else:
        monkeypatch.setenv(settings.PLAN.name, mode)

    plan = calibrate(tmp_path, FakeFeature(speedups=speedups, kernel=kernel), FakeFeature("next"))

    assert plan.selections["fake"].endswith(f"{cause}, for b")
    assert get_selection(plan) == plan.selections["fake"]
    assert plan.is_enabled("next") == (mode != "pinned")


@pytest.mark.parametrize("env", [{"VLLM_WEFT_PLAN": " Untimed "}, {"VLLM_WEFT_PASSES": "+fake"}])
def test_setting_overrides_the_timing(tmp_path, monkeypatch, env):
    monkeypatch.setenv(*env.copy().popitem())

    plan = calibrate(tmp_path, feature := FakeFeature(speedups=TWO_SHAPES))

    assert get_selection(plan, "a") == get_selection(plan, "b") == Tokens(1)
    assert (feature.num_checks, feature.num_timings) == (8, 0)


def test_warm_start_repeats_nothing_unless_asked(tmp_path, monkeypatch):
    cold = calibrate(tmp_path, FakeFeature(speedups=TWO_SHAPES))
    faster = {key: {"default": [2] * 4} for key in "ab"}

    assert calibrate(tmp_path, feature := FakeFeature(speedups=faster)) == cold
    assert feature.num_checks == 0
    monkeypatch.setenv(settings.PLAN.name, "remeasure")
    assert get_selection(calibrate(tmp_path, feature), "b") == Tokens(1)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:40], lambda b: b"", lambda b: b.replace(b"0.5", b"0.6"), lambda b: b"[1]"],
)
def test_damaged_record_is_a_cache_miss(tmp_path, damage):
    expected, path = calibrate(tmp_path, FakeFeature()), tmp_path / "rank-0.json"
    path.write_bytes(damage(path.read_bytes()))
    (tmp_path / "running-damaged.json").write_text("[")

    assert calibrate(tmp_path, feature := FakeFeature()) == expected
    assert feature.num_timings == 4


def test_unwritable_cache_does_not_stop_a_start(tmp_path):
    (tmp_path / "file").touch()

    assert calibrate(tmp_path / "file" / "cache", FakeFeature()).is_enabled("fake")


def test_time_limit_leaves_the_rest_off_until_it_is_raised(tmp_path, monkeypatch):
    def run():
        features = [FakeFeature(name) for name in ("first", "second", "third")]
        plan = calibrate(tmp_path, *features, seconds_per_timing=11)
        selections = [get_selection(plan, name=feature.name) for feature in features]
        return selections, [feature.num_timings for feature in features]

    reason = "calibration did not reach it within VLLM_WEFT_CALIBRATION_TIMEOUT=60"
    assert run() == ([Tokens(1), Tokens(1, 2), reason], [4, 2, 0])
    assert run() == ([Tokens(1), Tokens(1, 2), reason], [0, 0, 0])
    monkeypatch.setenv(settings.CALIBRATION_TIMEOUT.name, "100")
    assert run() == ([Tokens(1)] * 3, [0, 4, 4])


def test_out_of_memory_is_not_remembered(tmp_path):
    def raise_error(*_):
        raise torch.OutOfMemoryError("no memory")

    assert (
        "OutOfMemoryError"
        in calibrate(tmp_path, FakeFeature(kernel=raise_error)).selections["fake"]
    )
    assert calibrate(tmp_path, FakeFeature()).is_enabled("fake")


def run_in_child(directory, signal_number, variant="default"):
    """Calibrate in a process that gets a signal from the kernel of `variant`."""

    def kernel(x, shape, current_variant):
        if current_variant == variant:
            signal.raise_signal(signal_number)
        return x

    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            # A shell ignores it for its background jobs.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            speedups = {"a": {"default": [2] * 4, "other": [3] * 4}}
            calibrate(directory, FakeFeature(speedups=speedups, kernel=kernel))
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_crash_turns_off_each_feature_that_shares_the_kernel(tmp_path):
    assert run_in_child(tmp_path, signal.SIGKILL) == -signal.SIGKILL
    features = FakeFeature(), FakeFeature("sharing", kernel_file="fake"), FakeFeature("other")

    for _ in range(2):
        selections = calibrate(tmp_path, *features).selections
        reason = "a start ended while calibrating fake"
        assert selections == {"fake": reason, "sharing": reason, "other": Tokens(1)}
    assert [feature.num_checks for feature in features] == [0, 0, 4]


def test_crash_of_an_alternative_keeps_the_default(tmp_path):
    assert run_in_child(tmp_path, signal.SIGKILL, "other") == -signal.SIGKILL
    feature = FakeFeature(speedups={"a": {"default": [2] * 4, "other": [3] * 4}})

    assert get_selection(calibrate(tmp_path, feature)) == Tokens(1)
    assert (feature.variants, feature.num_checks) == ({"a": "default"}, 0)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 0)]
)
def test_stopping_a_start_is_no_crash(tmp_path, number, status):
    assert run_in_child(tmp_path, number) == status

    assert calibrate(tmp_path, feature := FakeFeature()).is_enabled("fake")
    assert feature.num_checks == 4


def test_task_of_a_running_engine_is_no_crash(tmp_path):
    task, store = Task("fake", "a", "default", False, Tokens(), (1,), True), Store(tmp_path, 0)

    with pytest.raises(RuntimeError), store.mark_running(task):
        assert not store.find_crashes()
        raise RuntimeError("the device is unusable")

    assert store.find_crashes() == {Crash("fake", False)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pinned_plan_replaces_the_timings(tmp_path, monkeypatch, encoding):
    expected = calibrate(tmp_path / "source", FakeFeature(speedups=TWO_SHAPES))
    text = (tmp_path / "source" / "plan.json").read_text()
    (path := tmp_path / "My Plan.json").write_text(text, encoding, newline="\r\n")
    monkeypatch.setenv(settings.PLAN.name, f" {path} ")

    plan = calibrate(tmp_path, feature := FakeFeature(speedups=TWO_SHAPES | {"c": {"default": []}}))

    assert plan.shapes["fake"].items() >= expected.shapes["fake"].items()
    assert get_selection(plan, "c") == "the pinned plan has no entry for c"
    assert (feature.num_checks, feature.num_timings) == (4, 0)


def test_plan_of_format_1_stays_readable(tmp_path, monkeypatch):
    entries = {
        "a": {"tokens": [2, None], "variant": "other", "speedups": {"2": 1.5}},
        "b": {"tokens": "off"},
    }
    (path := tmp_path / "plan").write_text(json.dumps({"format": 1, "features": {"fake": entries}}))
    monkeypatch.setenv(settings.PLAN.name, str(path))
    feature = FakeFeature(speedups={key: {"default": [], "other": []} for key in "ab"})

    plan = calibrate(tmp_path, feature)

    assert (get_selection(plan, "a"), get_selection(plan, "b")) == (Tokens(2), "off")
    assert feature.variants["a"] == "other"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "no such file"),
        ("{", "not a readable JSON file"),
        ("[]", "the top level"),
        ('{"format": 2, "features": {}}', "at format"),
        ('{"format": 1, "features": {"fake": {"a": {"tokens": [0, 8]}}}}', "fake > a > tokens"),
        ('{"format": 1, "features": {"fake": {"a": {"tokens": [8, 2]}}}}', "fake > a > tokens"),
    ],
)
def test_bad_pinned_plan_names_the_cause(tmp_path, monkeypatch, text, cause):
    if text:
        (tmp_path / "plan").write_text(text)
    monkeypatch.setenv(settings.PLAN.name, str(tmp_path / "plan"))

    with pytest.raises(settings.SettingError, match=f"VLLM_WEFT_PLAN.*{cause}"):
        load_pinned_plan()


def calibrate_on_rank(directory):
    rank = torch.distributed.get_rank()

    def all_reduce(x, *_):
        torch.distributed.all_reduce(total := x.clone())
        return total / torch.distributed.get_world_size()

    def run():
        return calibrate(
            directory / str(rank),
            FakeFeature("slow", {"a": {"default": [2, 2, 0.5 if rank == 1 else 2, 0.9 + rank]}}),
            FakeFeature("wrong", kernel=lambda x, *_: x * (2 if rank == 2 else 1)),
            FakeFeature("one stage", {f"stage {rank % 2}": {"default": [2] * 4}}),
            FakeFeature("link", kernel=all_reduce, is_collective=True),
        )

    plans = [run()]
    if rank == 3:  # One host has lost its cache, so all ranks must run the collective again.
        (directory / "3" / "rank-3.json").unlink()
    plans.append(run())
    torch.distributed.all_gather_object(by_rank := [None] * 4, plans)
    assert by_rank == [[plans[0]] * 2] * 4
    assert get_selection(plans[0], name="slow") == Tokens(1, 2)
    assert "differs from the reference" in plans[0].selections["wrong"]
    assert plans[0].get_enabled_shapes("one stage").keys() == {"stage 0", "stage 1"}
    assert plans[0].is_enabled("link")


@pytest.mark.slow
def test_ranks_adopt_one_plan(tmp_path, ranks):
    ranks.run(4, calibrate_on_rank, tmp_path)
