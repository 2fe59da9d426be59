"""Events, runs, gaps and windows in signals and prices."""

from collections import namedtuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .inputs import bools, floats, idiom, ints

SERIES = floats(67, dtype="float64")
FINITE = floats(67, dtype="float64", special=False)
GAPPY = floats(67, dtype="float64", special=False, gaps=True)
PRICES = floats(67, dtype="float64", low=95, high=105, special=False)
CHANNELS = floats(4, 67)
FLAGS = bools(67)
SECONDS = ints(67, low=1_700_000_000, high=1_701_000_000)

Bars = namedtuple("Bars", "high low close")


def moving_average(x, n):
    total = np.cumsum(np.insert(x, 0, 0.0))
    return (total[n:] - total[:-n]) / n


@idiom(SERIES, 1.0)
def rising_edges(x, level):
    return np.where((x[:-1] < level) & (x[1:] >= level))[0] + 1


@idiom(SERIES)
def zero_crossing_rate(x):
    return np.count_nonzero(np.diff(np.signbit(x))) / (len(x) - 1)


@idiom(SERIES, 1.5)
def peaks_above(x, height):
    is_peak = np.r_[False, (x[1:-1] > x[:-2]) & (x[1:-1] >= x[2:]), False]
    return is_peak & (x > height)


@idiom(SERIES)
def turning_points(x):
    return np.nonzero(np.diff(np.sign(np.diff(x))) != 0)[0] + 1


@idiom(FLAGS)
def run_starts_and_lengths(active):
    steps = np.diff(active.astype(np.int8), prepend=0, append=0)
    starts, ends = np.flatnonzero(steps == 1), np.flatnonzero(steps == -1)
    return starts, ends - starts


@idiom(SERIES)
def longest_dry_spell(rain):
    dry = rain < 1.0
    count = np.cumsum(dry)
    return (count - np.maximum.accumulate(np.where(dry, 0, count))).max()


@idiom(GAPPY)
def forward_fill(x):
    index = np.where(~np.isnan(x), np.arange(x.size), 0)
    np.maximum.accumulate(index, out=index)
    return x[index]


@idiom(GAPPY, sums=True)
def blank_outliers(x):
    z = (x - np.nanmean(x)) / np.nanstd(x, ddof=1)
    x[np.abs(z) > 1.5] = np.nan
    return z


@idiom(SERIES, 3.0)
def despike(x, limit):
    y = np.array(x)
    inner = y[1:-1]
    expected = 0.5 * (x[:-2] + x[2:])
    spike = np.abs(inner - expected) > limit
    inner[spike] = expected[spike]
    return y


@idiom(SERIES, {"fail": (-3.5, 3.5), "suspect": (-2.5, 2.5)})
def gross_range_flags(x, spans):
    flags = np.ones(len(x), dtype="uint8")
    for code, name in ((3, "suspect"), (4, "fail")):
        low, high = spans[name]
        flags[(x < low) | (x > high)] = code
    flags[x != x] = 9
    return flags


@idiom(ints(67, low=0, high=2, dtype="int16"), 3)
def stuck_sensor(x, n):
    windows = sliding_window_view(x, n)
    return (windows == windows[:, :1]).all(axis=1)


@idiom(PRICES, sums=True)
def moving_average_crossover(price):
    fast, slow = moving_average(price, 3), moving_average(price, 8)
    gap = fast[-len(slow) :] - slow
    return gap, np.where(gap > 0.11, 1, np.where(gap < -0.11, -1, 0))


@idiom(PRICES)
def maximum_drawdown(price):
    drawdown = price / np.maximum.accumulate(price) - 1
    return {"depth": drawdown.min(), "trough": drawdown.argmin()}


@idiom(PRICES, sums=True)
def downside_deviation(price):
    returns = np.diff(price) / price[:-1]
    return returns[returns < 0].std(ddof=1) * np.sqrt(252)


@idiom(PRICES, sums=True)
def relative_strength(close):
    delta = np.diff(close)
    gain, loss = delta.copy(), delta.copy()
    gain[gain < 0] = 0
    loss[loss > 0] = 0
    return 100 - 100 / (1 + gain[-14:].mean() / abs(loss[-14:].mean()))


@idiom(Bars(PRICES, PRICES, PRICES))
def true_range(bars):
    previous = np.roll(bars.close, 1)
    previous[0] = bars.close[0]
    spans = [bars.high - bars.low, abs(bars.high - previous), abs(bars.low - previous)]
    return np.maximum.reduce(spans)


@idiom(PRICES, ints(67, low=0, high=10_000))
def on_balance_volume(close, volume):
    direction = np.sign(close[1:] - close[:-1]).astype(int)
    return np.concatenate(([0], (direction * volume[1:]).cumsum()))


@idiom(SECONDS)
def office_hours(t):
    days, seconds = np.divmod(t, 86400)
    hour, weekday = seconds // 3600, (days + 3) % 7
    return (weekday < 5) & (hour >= 9) & (hour < 17)


@idiom(ints(67, low=1, high=2400), 1800)
def session_ids(waits, timeout):
    t = np.cumsum(waits)
    new = np.empty(t.shape, dtype=bool)
    new[0] = True
    np.greater(t[1:] - t[:-1], timeout, out=new[1:])
    return new.cumsum() - 1


@idiom(ints(67, dtype="uint16"))
def counter_rollovers(counter):
    wrapped = counter[1:] < counter[:-1]
    return np.diff(counter), wrapped.sum()


@idiom(floats(67, dtype="float64", low=0, high=360))
def sharp_turns(heading):
    turn = np.mod(np.diff(heading) + 180, 360) - 180
    return turn, np.fabs(turn) > 90


@idiom(ints(67, dtype="int16"), 8, sums=True)
def loud_frames(pcm, frame):
    x = pcm.astype(np.float32) / 32768.0
    frames = x[: len(x) // frame * frame].reshape(-1, frame)
    rms = np.sqrt(np.mean(frames**2, axis=1))
    return rms, rms > 0.55


@idiom(floats(67, low=-1.25, high=1.25, special=False), 0.25)
def gate_and_quantize(audio, floor):
    audio *= np.abs(audio) >= floor
    np.clip(audio, -1.0, 1.0, out=audio)
    return (audio * 32767).astype(np.int16)


@idiom(CHANNELS, 3.75)
def first_arrival_per_channel(x, threshold):
    hit = x > threshold
    first = hit.argmax(axis=-1)
    first[~hit.any(axis=-1)] = -1
    return first


@idiom(floats(4, 67, special=False), floats(67, low=-1, high=2, special=False), sums=True)
def subtract_baseline(epochs, times):
    return epochs - epochs[:, times < 0].mean(axis=1, keepdims=True)


@idiom(CHANNELS, ints(4, low=1, high=68))
def last_alarm_in_padded_batch(x, lengths):
    steps = x.shape[1]
    alarm = (x > 3) & (np.arange(steps)[None, :] < lengths[:, None])
    return np.where(alarm.any(1), steps - 1 - np.argmax(alarm[:, ::-1], axis=1), -1)


@idiom(floats(67, low=-5, high=20), floats(67, low=10, high=35), sums=True)
def growing_degree_days(tmin, tmax, base=10.0, cap=30.0):
    daily = (np.fmax(tmin, base) + np.fmin(tmax, cap)) / 2 - base
    return np.sum(daily, where=np.isfinite(daily) & (daily > 0), dtype=np.float64)


@idiom(FINITE)
def mann_kendall_statistic(x):
    later = np.triu(np.ones((x.size, x.size), dtype=bool), k=1)
    up, down = np.less.outer(x, x), np.greater.outer(x, x)
    return np.sum(up & later) - np.sum(down & later)
