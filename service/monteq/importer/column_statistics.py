"""Classification of a log's column as measurements, integers or labels, in bounded memory."""

import math
import re
from functools import cached_property
from itertools import pairwise
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from monteq.client.connection import JsonObject
from monteq.core.arrays import Floats
from monteq.errors import InvalidInput, format_value
from monteq.formats.column import Column, mark_missing_strings
from monteq.formats.column_types import TEXT
from monteq.formats.text_parsing import normalize_label, parse_numbers

MAX_DISTINCT_VALUES = 1_000_000
MAX_DISTINCT_NUMBERS = 10_000  # a state dimension with more is a measurement
MAX_GAP_FACTOR, SMALL_RANGE_SIZE = 10, 1000  # sparser integers (postal codes) are not a range
MAX_BINS = 20  # default maximum; a column with no more distinct values is rarely a measurement
STEPS_PER_STATE_ACTION = 20  # a table needs about this many steps per cell
SAMPLE_SIZE = 100_000
_MAX_UNDERSAMPLED_RANGE_VALUES = 100
_PREVIEW_ROWS = 1000
_INTEGER_PATTERN = re.compile(r"0|-?[1-9]\d{0,14}", re.ASCII)
_QUANTITY_PATTERN = re.compile(r"\W{0,4}\d[\d.,' ]*\D{0,8}")  # such as $12.50, 45% or 3 kg
_BOOLEAN_VALUES = {"false": 0, "true": 1}


class ColumnStatistics:
    """The distinct values of one dimension until it proves to be a measurement, and a sample."""

    def __init__(self, noun: str, name: str, *, can_measure: bool, needs_sample: bool) -> None:
        """`noun` is "state" or "action". It is also the `name` in a space without dimensions."""
        self._is_state_dimension = noun == "state" != name
        self.name, self.can_measure = name, can_measure
        self.is_measurement = False
        self.distinct_values: dict[str, str] = {}  # normalized value -> shortest spelling
        self.row_count = 0
        self.has_blanks = False
        self.first_missing_cell: Column | None = None
        self._column_name, self._needs_sample = name, needs_sample and can_measure
        self._seen_spellings: set[str] = set()
        self._deferred_error: InvalidInput | None = None
        self._rng = np.random.default_rng(0)
        self._sample, self._sample_keys = np.empty(0), np.empty(0)

    def observe_column(self, column: Column, *, is_primary: bool = True) -> None:
        """Next states and legal actions are not primary: they add values, but no rows."""
        if is_primary:
            self._column_name = column.name
            self.row_count += len(column.array)
            self.has_blanks |= bool(column.array.null_count)
            if (
                self.first_missing_cell is None
                and (is_missing := column.mark_missing_tokens()).any()
            ):
                self.first_missing_cell = column.take_rows(is_missing.nonzero()[0][:1])
        if not self.is_measurement:
            self._add_distinct_values(column)
        if self._needs_sample:
            try:
                self._add_to_sample(column.to_numbers(strict=False))
            except InvalidInput as error:  # raised only if the dimension is binned
                self._deferred_error = self._deferred_error or error

    def _add_distinct_values(self, column: Column) -> None:
        # The preview decides most columns of measurements without a pass over all their values.
        for array in column.array[:_PREVIEW_ROWS], column.array:
            strings = array.unique().drop_null().cast(TEXT)
            if self.can_measure and self._has_many_numbers(strings):
                self.is_measurement = True
                return
        for text in set(strings.to_pylist()) - self._seen_spellings:
            self._seen_spellings.add(text)
            label, value = normalize("NFC", text.strip()), normalize_label(text)
            previous = self.distinct_values.get(value, label)
            self.distinct_values[value] = min(previous, label, key=lambda text: (len(text), text))
        if len(self.distinct_values) > MAX_DISTINCT_VALUES:
            raise InvalidInput(
                f"more than {MAX_DISTINCT_VALUES:,} distinct values: bin them with --bins "
                'NAME=N, or create an MDP with {"open": true} states and give it as --mdp',
                column=column.name,
            )

    def _has_many_numbers(self, strings: pa.Array) -> bool:
        if len(strings) <= MAX_BINS:
            return False
        numbers = _parse_if_mostly_numbers(strings)
        return (len(numbers) > MAX_BINS and _has_fractions(numbers)) or (
            self._is_state_dimension and len(numbers) > MAX_DISTINCT_NUMBERS
        )

    def _add_to_sample(self, numbers: Floats) -> None:
        """Reservoir-sample `numbers`: give each a random key, and keep the smallest keys."""
        numbers = numbers[np.isfinite(numbers)]
        self._sample = np.append(self._sample, numbers)
        self._sample_keys = np.append(self._sample_keys, self._rng.random(len(numbers)))
        if len(self._sample) > SAMPLE_SIZE:
            selected = self._sample_keys.argpartition(SAMPLE_SIZE)[:SAMPLE_SIZE]
            self._sample, self._sample_keys = self._sample[selected], self._sample_keys[selected]

    @cached_property
    def _present_values(self) -> list[str]:
        values = np.array(list(self.distinct_values), object)
        present: list[str] = values[~mark_missing_strings(pa.array(values, TEXT))].tolist()
        return present

    @cached_property
    def _numbers(self) -> Floats:
        return _parse_if_mostly_numbers(pa.array(self._present_values, TEXT))

    @property
    def _is_numeric(self) -> bool:
        """Whether all values are missing or numbers, other than words such as "yes"."""
        has_words = any(
            map(str.isalpha, set(map(str.lower, self._present_values)) - {*_BOOLEAN_VALUES})
        )
        return len(self._numbers) == len(self._present_values) and not has_words

    @property
    def _is_nearly_unique(self) -> bool:
        return 2 * len(self._present_values) > self.row_count

    def classify_state(self, *, for_table: bool) -> None:
        """Decide, after the last row, whether a state dimension is a measurement."""
        if self.is_measurement or not self.can_measure:
            return
        numbers, is_named = self._numbers, self._is_state_dimension
        count = len(numbers)
        is_undersampled = count > MAX_BINS and count * STEPS_PER_STATE_ACTION > self.row_count
        rarely_repeats = (count >= 6 and 3 * count >= self.row_count) or (
            count >= 3 and is_named and self._is_nearly_unique
        )
        if not count:
            self.is_measurement = not self._present_values
        elif _has_fractions(numbers):
            self.is_measurement = count > MAX_BINS or rarely_repeats
        elif "size" in _build_discrete_spec({text: text for text in self._present_values}, True):
            is_wide = count > _MAX_UNDERSAMPLED_RANGE_VALUES
            self.is_measurement = is_named and not for_table and is_wide and is_undersampled
        else:  # amounts, unless they repeat as codes do
            is_amount = is_undersampled or (count > MAX_BINS and _is_regular_grid(numbers))
            self.is_measurement = rarely_repeats or (is_named and is_amount)
        if is_named and not for_table and self.first_missing_cell and self._is_numeric:
            self.is_measurement = True
        if not self.is_measurement and len(self._present_values) > MAX_BINS:
            self._reject_quantities()

    def promote_numbers(self) -> None:
        """Beside a continuous dimension, let a column of many or fractional numbers take any."""
        if self.can_measure and not self.is_measurement and self._is_numeric:
            is_range = "size" in self.build_discrete_spec(with_gaps=True)
            is_wide_range = is_range and len(self._numbers) > MAX_BINS
            self.is_measurement = is_wide_range or _has_fractions(self._numbers)

    def classify_action(self, *, allows_many_labels: bool) -> None:
        """Decide, after the last row, whether an action dimension is a measurement."""
        if self.is_measurement:
            return
        count = len(self._numbers)
        if self.can_measure and _has_fractions(self._numbers):
            self.is_measurement = count > MAX_BINS or (count >= 6 and 3 * count >= self.row_count)
            return
        has_many_values = count > MAX_BINS and self._is_nearly_unique and not allows_many_labels
        if has_many_values and "labels" in self.build_discrete_spec(with_gaps=False):
            remedy = "" if self.can_measure else "--ignore the behavior probabilities and "
            self._reject_labels(f"{remedy}bin them with --bins {self.name}=10")

    def _reject_quantities(self) -> None:
        matches = map(_QUANTITY_PATTERN.fullmatch, self._present_values)
        is_quantity = 2 * sum(map(bool, matches)) > len(self._present_values)
        if self._is_nearly_unique and is_quantity and not len(self._numbers):
            self._reject_labels("write numbers without units or symbols")

    def _reject_labels(self, remedy: str) -> None:
        raise InvalidInput(
            f"its {len(self._present_values):,} distinct values in {self.row_count:,} rows, such "
            f"as {format_value(min(self._present_values))}, would be nearly one label per row: "
            f"{remedy}, or keep the labels with --bins {self.name}=0",
            column=self._column_name,
        )

    def build_discrete_spec(self, *, with_gaps: bool) -> JsonObject:
        return _build_discrete_spec(self.distinct_values, with_gaps)

    def build_binned_spec(self, bin_count: int) -> JsonObject:
        if self._deferred_error:
            raise self._deferred_error
        return {"edges": _compute_bin_edges(self._sample, bin_count) or [0]}


def _parse_if_mostly_numbers(strings: pa.Array) -> Floats:
    """Return the finite numbers if they outnumber other text, which validation then rejects."""
    numbers = parse_numbers(strings)
    finite: Floats = numbers[np.isfinite(numbers)]
    return finite if len(finite) > np.count_nonzero(np.isinf(numbers)) else finite[:0]


def _has_fractions(numbers: Floats) -> bool:
    return bool((numbers != np.floor(numbers)).any())


def _is_regular_grid(integers: Floats) -> bool:
    """Test for multiples of one unit with few gaps, such as prices rounded to 100."""
    offsets = list(map(int, (integers - integers.min()).tolist()))
    return max(offsets) <= math.gcd(*offsets) * MAX_GAP_FACTOR * len(offsets)


def _build_discrete_spec(spellings: dict[str, str], with_gaps: bool) -> JsonObject:
    """Build an integer range or a label list.

    Only states allow a range `with_gaps`: an unobserved state is harmless, but the learner could
    choose a nonexistent action.
    """
    numbers = [
        int(text) if _INTEGER_PATTERN.fullmatch(text) else _BOOLEAN_VALUES.get(text.lower())
        for text in spellings
    ]
    integers = {number for number in numbers if number is not None}
    if None in numbers:
        return {"labels": sorted(spellings.values())}
    if not integers:
        return {"size": 1}  # validation rejects the blank cells
    max_size = max(MAX_GAP_FACTOR * len(integers), SMALL_RANGE_SIZE) if with_gaps else len(integers)
    for start in min(*integers, 0), min(integers):
        if (size := max(integers) - start + 1) <= max_size:
            return {"size": size, "start": start}
    return {"labels": list(map(str, sorted(integers)))}


def _compute_bin_edges(sample: Floats, bin_count: int) -> list[float]:
    """Return rounded quantiles that split `sample` into about equally populated bins."""
    if not len(sample):
        return []
    fractions = np.linspace(0, 1, bin_count + 1)
    quantiles = np.unique(np.quantile(sample, fractions))
    if len(quantiles) <= 2:  # one value dominates the sample
        quantiles = np.unique(np.quantile(np.unique(sample), fractions))
    widths = [high - low for low, high in pairwise(quantiles.tolist())]
    return [
        round(edge, 1 - math.floor(math.log10(min(adjacent_widths)))) + 0.0
        for edge, adjacent_widths in zip(quantiles[1:-1].tolist(), pairwise(widths), strict=True)
    ]
