from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clew.events.units import to_milli
from clew.service.wire.errors import InvalidError
from clew.service.wire.quantities import (
    MAX_AMOUNT,
    MAX_SECONDS,
    check_resource_spelling,
    format_amount,
    format_duration,
    parse_amount,
    parse_amount_option,
    parse_duration,
    parse_resources,
)

NEAR_MISSES = st.one_of(
    st.text("0123456789.eE+- mkKMGiPhsdµ", max_size=12), st.text(), st.floats(), st.integers()
)


@pytest.mark.parametrize(
    ("resource", "quantity", "amount"),
    [
        ("cpu", 2, 2),
        ("cpu", "500m", 0.5),
        ("cpu", ".25", 0.25),
        ("cpu", 0.1 + 0.2, 0.3),
        ("cpu", "1k", 1000),
        ("gpu", "1e1", 10),
        ("memory", "4Gi", 4 * 2**30),
        ("memory", "1.5G", 1_500_000_000),
        ("memory", " 10 Mi ", 10 * 2**20),
        ("memory", "1.1Ki", 1127),
        ("memory", 2**53, 2**53),
        ("memory", "4GB", 4 * 10**9),
        ("memory", "512MB", 512 * 10**6),
        ("memory", "4GiB", 4 * 2**30),
        ("memory", "4g", 4 * 2**30),
        ("memory", "512mb", 512 * 2**20),
        ("memory", "4gi", 4 * 2**30),
        ("memory", "4K", 4096),
        ("memory", "4k", 4000),
        ("memory", "4000", 4000),
        ("memory", "4000m", 4),
        ("disk", "1TB", 10**12),
    ],
)
def test_amounts(resource, quantity, amount):
    parsed = parse_amount(resource, quantity)
    assert (parsed, type(parsed)) == (amount, type(amount))


@pytest.mark.parametrize(
    ("resource", "quantity", "cause"),
    [
        ("cpu", -1, "negative"),
        ("cpu", "0.0001", "finer than a thousandth"),
        ("cpu", "1K", "not a quantity"),
        ("cpu", "1,5", "not a quantity"),
        ("cpu", "1".ljust(101), "100 characters"),
        ("cpu", 10**12 + 0.5, "too large for a fraction"),
        ("cpu", True, "not a quantity"),
        ("cpu", float("nan"), "not a quantity"),
        ("memory", "512m", "fraction of a byte"),
        ("memory", "1e999", "too large"),
        ("memory", "4Gb", "4GB for powers of 1000, or 4Gi"),
        ("cpu", "4g", "not a quantity"),
        ("memory", 2**53 + 1, "too large"),
    ],
)
def test_refused_amounts(resource, quantity, cause):
    with pytest.raises(InvalidError, match=cause):
        parse_amount(resource, quantity)


def test_resources_are_canonical_and_sorted():
    written = {"nvidia.com/gpu": 1, "vcore": "250m", "disk": 0}
    assert list(parse_resources(written, "r").items()) == [("cpu", 0.25), ("gpu", 1)]
    assert parse_resources(written, "r", keep_zeros=True)["disk"] == 0


@pytest.mark.parametrize(
    ("written", "message"),
    [({"cpu": 1, "vcore": 1}, "r.vcore: cpu is given twice"), ({"a b": 1}, "not a resource name")],
)
def test_refused_resources(written, message):
    with pytest.raises(InvalidError, match=message):
        parse_resources(written, "r")


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        (90, 90),
        ("1.5", 1.5),
        ("1h30m", 5400),
        ("500ms", 0.5),
        ("7d", 604800),
        ("0s", 0),
        ("1:30:00", 5400),
        ("100:00:00", 360_000),
        ("1-12:00:00", 129_600),
        ("1-12", 129_600),
        ("1-0:30", 88_200),
        ("90min", 5400),
        ("2 hours 5 sec", 7205),
        ("2H", 7200),
        ("1w", 604_800),
    ],
)
def test_durations(duration, seconds):
    assert parse_duration(duration, "wait") == seconds


@pytest.mark.parametrize(
    "duration",
    [
        "",
        "1:30",
        "1h30",
        "-1s",
        -1,
        True,
        float("nan"),
        "99999d",
        "1m30m",
        "1:75:00",
        "1-90",
        "2mo",
    ],
)
def test_refused_durations(duration):
    with pytest.raises(InvalidError, match=r"^wait: "):
        parse_duration(duration, "wait")


@given(st.integers(0, 10**15))
def test_every_thousandth_is_exact(thousandths):
    amount = parse_amount("cpu", f"{thousandths}m")
    assert to_milli(amount) == thousandths
    assert parse_amount("cpu", amount) == amount


@given(st.sampled_from(["cpu", "memory"]), NEAR_MISSES)
def test_any_quantity_is_in_range_or_refused(resource, quantity):
    with suppress(InvalidError):
        assert 0 <= parse_amount(resource, quantity) <= MAX_AMOUNT


@given(NEAR_MISSES)
def test_any_duration_is_in_range_or_refused(duration):
    with suppress(InvalidError):
        assert 0 <= parse_duration(duration, "wait") <= MAX_SECONDS


@pytest.mark.parametrize(
    ("duration", "meanings"), [("1:30", "1h30m .* 1m30s"), ("3M", "3m .* 90d")]
)
def test_ambiguous_duration_names_both_meanings(duration, meanings):
    with pytest.raises(InvalidError, match=f"ambiguous: write {meanings}"):
        parse_duration(duration, "wait")


@given(st.integers(0, 10**12))
def test_formatted_duration_parses_to_the_same_value(milliseconds):
    seconds = milliseconds / 1000
    assert parse_duration(format_duration(seconds), "wait") == seconds


@pytest.mark.parametrize(
    ("resource", "text", "message"),
    [
        ("memory", "4000", "4000Mi; for bytes write 4000B"),
        ("memory", "16", "16Gi"),
        ("memory", "64000m", "64000Mi"),
        ("ephemeral-storage", "512m", "512Mi"),
        ("cpu", "500M", "size suffix"),
        ("gpu", "-1", "negative"),
    ],
)
def test_likely_mistake_in_an_option_is_rejected(resource, text, message):
    with pytest.raises(InvalidError, match=f"^--option: .*{message}"):
        parse_amount_option(resource, text, "--option")


@pytest.mark.parametrize(("text", "expected"), [("0", 0), ("4000B", 4000), (str(2**30), 2**30)])
def test_memory_option_accepts_explicit_or_plausible_bytes(text, expected):
    assert parse_amount_option("memory", text, "--memory") == expected


@pytest.mark.parametrize(
    ("built_in", "names"),
    [
        ("cpu", "cpus CPU cores vcores vCore ncpus requests.cpu"),
        ("memory", "mem RAM Memory memory-mb mem_gb"),
        ("gpu", "gpus GPU nvidia.com/gpus gres/gpu yarn.io/gpu num_gpus"),
    ],
)
def test_misspelled_built_in_resource_is_rejected(built_in, names):
    for name in names.split():
        with pytest.raises(InvalidError, match=f"write '{built_in}'"):
            check_resource_spelling(name)


@pytest.mark.parametrize("name", ["vcore", "nvidia.com/gpu", "amd.com/gpu", "gpu-memory", "tpu"])
def test_other_resource_name_is_accepted(name):
    check_resource_spelling(name)


@pytest.mark.parametrize(
    ("resource", "amount", "expected"),
    [
        ("memory", 10287305667379.2, "9.36Ti"),
        ("memory", 2**30 - 1, "1Gi"),
        ("memory", -(2**29), "-512Mi"),
        ("memory", 100.4, "100"),
        ("hugepages-2Mi", 2**31, "2Gi"),
        ("cpu", 0.1 + 0.2, "0.3"),
        ("cpu", 100.0, "100"),
    ],
)
def test_amount_is_formatted(resource, amount, expected):
    assert format_amount(resource, amount) == expected
