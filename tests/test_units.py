import json
from datetime import timedelta
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drmaapool.errors import ConfigError
from drmaapool.units import (
    Duration,
    Size,
    format_duration,
    format_size,
    parse_duration,
    parse_size,
    parse_timeout,
)

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("text", ["4G", "4GB", "4 gb", "4GiB", "4Gi", " 4096M ", "4.0\xa0GB"])
def test_every_unit_of_size_is_binary(text):
    assert parse_size(text, "memory") == 4 * 1024**3


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("90s", 90),
        ("90min", 5400),
        ("1.5 hours", 5400),
        ("1h 30m", 5400),
        ("1:30:00", 5400),
        ("100:00:00", 360000),
        ("2-12:00:00", 216000),
        ("2-12", 216000),
        ("2:12:00:00", 216000),
        ("1.1s", 2),
        (timedelta(hours=1, microseconds=1), 3601),
    ],
)
def test_times(value, seconds):
    assert parse_duration(value, "walltime") == seconds


@pytest.mark.parametrize(
    ("parse", "value", "advice"),
    [
        (parse_size, 4096, '"4096MB"'),
        (parse_size, "4096", '"4096MB"'),
        (parse_size, "1,5GB", "not a size"),
        (parse_size, "-1GB", "not a size"),
        (parse_size, "0GB", "more than zero"),
        (parse_size, True, "not a size"),
        (parse_size, Duration(5), "no unit"),
        (parse_duration, 90, '"90min"'),
        (parse_duration, "10:30", '"10h30min" or "10min30s"'),
        (parse_duration, "1h30", "not a time"),
        (parse_duration, "1:75:00", "not a time"),
        (parse_duration, "2 months", "not a time"),
        (parse_duration, timedelta(0), "more than zero"),
        (parse_timeout, -1, "zero or more"),
        (parse_timeout, float("nan"), "zero or more"),
        (parse_timeout, "10:30", "ambiguous"),
    ],
)
def test_refusals_name_the_option_and_the_fix(parse, value, advice):
    with pytest.raises(ConfigError, match=r"^thing=") as caught:
        parse(value, "thing")
    assert advice in str(caught.value)


@pytest.mark.parametrize("value", [0.5, "0.5", "500ms", timedelta(seconds=0.5)])
def test_timeouts_take_plain_seconds_and_keep_fractions(value):
    assert parse_timeout(value, "item_timeout") == 0.5


def test_amounts_print_as_numbers_and_show_as_typed():
    size, time = parse_size("1500MB", "memory"), parse_duration("90min", "walltime")
    assert f"{size} {time} {json.dumps(size)}" == "1572864000 5400 1572864000"
    assert (repr(size), repr(time), repr(Size(3 << 29))) == ("'1500MB'", "'1h30min'", "'1.5GB'")


@seeded
@given(st.integers(1, 2**60))
def test_a_formatted_size_reads_back_as_no_less_and_barely_more(size):
    assert size <= parse_size(format_size(size), "memory") <= size * 1.01 + 1


@seeded
@given(st.integers(1, 10**9))
def test_a_formatted_time_reads_back_exactly(seconds):
    assert parse_duration(format_duration(seconds), "walltime") == seconds


@seeded
@given(st.decimals("0.001", "9999", places=3), st.integers(1, 5))
def test_sizes_round_up(number, power):
    exact = Fraction(number) * 1024**power
    assert 0 <= parse_size(f"{number}{'KMGTP'[power - 1]}", "memory") - exact < 1


@seeded
@given(st.text("0123456789.:-e gmhsb,", max_size=12))
def test_any_text_gives_a_positive_amount_or_a_config_error(text):
    for parse in (parse_size, parse_duration):
        try:
            assert parse(text, "thing") > 0
        except ConfigError as error:
            assert repr(text) in str(error)
