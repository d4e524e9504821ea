"""Conversion of a table column, of any supported type, to numbers, booleans or space indices."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.batch import FINAL_MISSING, compute_offsets, locate_in_segments
from monteq.core.spaces import (
    UNKNOWN_INDEX,
    Bins,
    Continuous,
    FlatSpace,
    Labels,
    Product,
    Range,
    Space,
    get_binned_axes,
    invalidate_outside_values,
)
from monteq.errors import InvalidInput, format_value
from monteq.formats.column_types import DICTIONARY_TEXT, TEXT, to_text_array
from monteq.formats.list_parsing import parse_list
from monteq.formats.text_parsing import (
    detect_ambiguous_separators,
    encode_labels,
    parse_numbers,
    replace_missing_with_null,
    try_parse_integers,
    try_parse_times,
)

MISSING_INDEX = FINAL_MISSING  # equal, so that a missing final state needs no conversion
_CARDINALITY_SAMPLE_SIZE = 1024  # cells


@dataclass(frozen=True)
class Column:
    """An Arrow array, with the column name and row numbers that error messages report."""

    array: pa.Array
    name: str
    get_row_number: Callable[[int], int]
    uses_decimal_comma: bool = False

    def reject_cell(self, index: int, detail: str) -> NoReturn:
        """Raise InvalidInput for the cell at `index`. The message is its value, then `detail`."""
        cell = self.array[index]
        if not cell.is_valid:
            value = "a blank cell"
        elif types.is_list(cell.type):
            value = format_value(cell.values[:7].to_pylist())
        else:
            value = format_value(cell.as_py())
        raise InvalidInput(f"{value} {detail}", row=self.get_row_number(index), column=self.name)

    def reject_if_any(self, invalid: Bools, detail: str) -> None:
        if invalid.any():
            self.reject_cell(int(invalid.argmax()), detail)

    @property
    def is_text(self) -> bool:
        return self.array.type in (TEXT, DICTIONARY_TEXT)

    def to_dictionary(self) -> tuple[pa.Array, Ints]:
        """Return the distinct values as strings and each cell's code. Null gets the next code."""
        encoded = self.array
        if not self.is_text:
            self._require_scalars("a label")
            encoded = encoded.cast(TEXT)
        if encoded.type == TEXT:
            encoded = encoded.dictionary_encode()
        codes = encoded.indices
        if encoded.null_count:
            codes = codes.fill_null(len(encoded.dictionary))
        return encoded.dictionary, codes.to_numpy()

    def _require_scalars(self, expected: str) -> None:
        if types.is_list(self.array.type):
            self.reject_cell(0, f"is not {expected}: the column holds lists")

    def to_numbers(self, expected: str = "a number", *, strict: bool = True) -> NDArray[Any]:
        """Convert to numbers, keeping the column's dtype. A missing value is NaN.

        Non-numeric text raises InvalidInput if `strict`, and becomes infinity otherwise.
        """
        numbers, codes = self._to_number_dictionary(expected)
        if strict and self.is_text and np.isinf(numbers).any():
            self.reject_if_any(_expand_dictionary(np.isinf(numbers), codes), f"is not {expected}")
        return _expand_dictionary(numbers, codes)

    def _to_number_dictionary(self, expected: str) -> tuple[NDArray[Any], Ints | None]:
        """Return (distinct numbers, each cell's code), or (each cell's number, None)."""
        array = self.array
        self._require_scalars(expected)
        if types.is_boolean(array.type):
            if not array.null_count:
                return unpack_booleans(array).view(np.int8), None
            array = array.cast(pa.int8())
        if array.type == TEXT and (integers := try_parse_integers(array)) is not None:
            return integers, None
        if array.type == TEXT and not self.uses_decimal_comma and _has_high_cardinality(array):
            with suppress(pa.ArrowInvalid):
                array = array.cast(pa.float64())
        if array.type not in (TEXT, DICTIONARY_TEXT):
            return array.to_numpy(zero_copy_only=False), None
        strings, codes = self.to_dictionary()
        if (ambiguous := detect_ambiguous_separators(strings, self.uses_decimal_comma)).any():
            detail = "may have a decimal mark or a thousands separator: write thousands with none, "
            detail += f"and decimals with a {'comma' if self.uses_decimal_comma else 'point'}"
            self.reject_if_any(np.append(ambiguous, False)[codes], detail)
        return np.append(parse_numbers(strings), np.nan), codes

    def to_floats(self) -> Floats:
        return self.to_numbers().astype(np.float64, copy=False)

    def to_boolean_masks(self) -> tuple[Bools, Bools]:
        """Return (is_true, is_false). Both are false for a missing value."""
        if types.is_boolean(self.array.type) and not self.array.null_count:
            return (is_true := unpack_booleans(self.array)), ~is_true
        numbers, codes = self._to_number_dictionary("true or false")
        is_true, is_false = numbers == 1, numbers == 0
        if (invalid := ~(is_true | is_false | np.isnan(numbers))).any():
            self.reject_if_any(_expand_dictionary(invalid, codes), "is not true or false")
        signs = _expand_dictionary(is_true.view(np.int8) - is_false, codes)
        return signs > 0, signs < 0

    def get_missing_mask(self) -> Bools:
        """Mark the cells that are null, NaN or an empty string."""
        if self.is_text:
            return unpack_booleans(pc.equal(self.array.cast(TEXT), "").fill_null(True))
        return unpack_booleans(self.array.is_null(nan_is_null=True))

    def mark_missing_tokens(self) -> Bools:
        """Mark the cells that are null, NaN or a missing-value token such as NA."""
        if self.array.type == TEXT:
            return mark_missing_strings(self.array)
        if not self.is_text:
            return self.get_missing_mask()
        strings, codes = self.to_dictionary()
        return _expand_dictionary(np.append(mark_missing_strings(strings), True), codes)

    def to_episode_ordinals(self) -> Ints:
        """Map episode ids to integers that increase in order of first appearance."""
        numbers = try_parse_integers(self.array) if self.array.type == TEXT else None
        if numbers is None:
            ids = self.to_episode_ids()
            numbers = ids.to_numpy() if types.is_integer(ids.type) else None
        else:
            ids = pa.array(numbers)
        if numbers is None or not is_nondecreasing(numbers):
            return np.asarray(ids.dictionary_encode().indices)
        return numbers

    def to_episode_ids(self) -> pa.Array:
        """Normalize ids to integers or strings that are equal exactly for the same episode."""
        ids = self.array
        self._require_scalars("an episode's id")
        if self.is_text:
            ids = pc.utf8_trim_whitespace(ids.cast(TEXT))
            if pc.any(pc.ends_with(ids, ".0")).as_py():
                ids = pc.replace_substring_regex(ids, r"^(-?\d+)\.0$", r"\1")
            self.reject_if_any(
                replace(self, array=ids).get_missing_mask(), "is not a valid episode id"
            )
            detail = "is an id that a spreadsheet has rounded: save the column as text"
            if pc.any(pc.match_substring(ids, "+")).as_py():
                rounded = pc.match_substring_regex(ids, r"^\d[.,]?\d*[Ee]\+\d+$")
                self.reject_if_any(unpack_booleans(rounded), detail)
        elif ids.null_count:
            self.reject_if_any(unpack_booleans(ids.is_null()), "is not a valid episode id")
        elif types.is_floating(ids.type):
            numbers = ids.to_numpy()
            is_exact = np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
            self.reject_if_any(~is_exact, "is not exact as a float: store ids as integers or text")
            ids = pa.array((numbers.astype(np.float64) + 0.0).view(np.int64))
        elif not types.is_integer(ids.type):
            ids = ids.cast(TEXT)
        return ids

    def to_sort_keys(self) -> NDArray[Any]:
        """Convert numbers or timestamps to numbers with the same ordering."""
        expected = "a number or a timestamp such as 2026-01-31 14:05:00, like the other cells"
        array = self.array
        self._require_scalars(expected)
        if self.is_text:
            array = try_parse_times(array.cast(TEXT))
        if array is None:
            times = self.to_numbers(expected, strict=False)
            self.reject_if_any(~np.isfinite(times), f"is not {expected}")
            return times
        if array.null_count or types.is_floating(array.type):
            missing = unpack_booleans(array.is_null(nan_is_null=True))
            self.reject_if_any(missing, f"is not {expected}")
        return np.asarray(array)

    def encode_elements(self, space: Space) -> Ints:
        """Return each cell's index in `space`, or UNKNOWN_INDEX, or MISSING_INDEX."""
        if isinstance(space, Range | Bins | Continuous):
            numbers, number_codes = self._to_number_dictionary(str(space))
            indices = space.encode_numbers(numbers)
            if numbers.dtype.kind == "f":
                indices[np.isnan(numbers)] = MISSING_INDEX
            return _expand_dictionary(indices, number_codes)
        if isinstance(space, Product) and types.is_list(self.array.type):
            return self._encode_product_elements(space)
        if types.is_list(self.array.type):
            return self.as_text().encode_elements(space)  # `import` infers labels such as "[0, 1]"
        strings, codes = self.to_dictionary()
        if isinstance(space, Labels):
            indices = encode_labels(strings.to_pylist(), space)
        else:
            lists = self._parse_lists(strings, codes)
            indices = np.maximum(lists._encode_product_elements(space), UNKNOWN_INDEX)
        if (unknown := indices == UNKNOWN_INDEX).any():
            indices[unknown & mark_missing_strings(strings)] = MISSING_INDEX
        if not self.array.null_count and np.array_equal(indices, np.arange(len(indices))):
            return codes  # the file's dictionary equals the space's labels
        return np.append(indices, np.int32(MISSING_INDEX)).take(codes)

    def to_axis_coordinates(self, axis: FlatSpace) -> Floats:
        """Return each cell's coordinate: NaN if it is missing, infinity if it is not on `axis`."""
        if types.is_null(self.array.type):
            return np.full(len(self.array), np.nan)
        if isinstance(axis, Labels):
            indices = self.encode_elements(axis)
            values = np.where(indices == MISSING_INDEX, np.nan, indices)
        else:
            values = self.to_numbers(str(axis), strict=False).astype(np.float64)
        is_missing = np.isnan(values)
        invalidate_outside_values(axis, values)
        values[is_missing] = np.nan
        return values

    def to_measurements(self, space: Space) -> Floats:
        """Return the raw values, of shape (cells, binned dimensions). Cells must be in `space`."""
        if not isinstance(space, Product):
            return self.to_numbers(strict=False).astype(np.float64)[:, None]
        if self.is_text:
            strings, codes = self.to_dictionary()
            used_codes, inverse = np.unique(codes, return_inverse=True)
            lists = self._parse_lists(strings, codes).take_rows(used_codes)
            return lists.to_measurements(space)[inverse]
        axes = get_binned_axes(space)
        columns = [self.get_list_element(axis).to_numbers(strict=False) for axis in axes]
        return np.column_stack(columns).astype(np.float64, copy=False)

    def as_text(self) -> Column:
        """Format non-string cells as strings, and lists as JSON."""
        return self if self.is_text else replace(self, array=to_text_array(self.array.to_pylist()))

    def as_lists(self) -> Column:
        """Parse strings as lists. A cell that is not a list becomes null."""
        if types.is_list(self.array.type):
            return self
        strings, codes = self.to_dictionary()
        lists = self._parse_lists(strings, codes).array
        return replace(self, array=lists.take(pa.array(codes, mask=codes == len(lists))))

    def get_list_element(self, index: int) -> Column:
        """Return the item at `index` of each list."""
        return replace(self, array=pc.list_element(self.array, index))

    def flatten_lists(self) -> Column:
        """Concatenate the lists. Each item keeps the row number of its list."""
        offsets = compute_offsets(pc.list_value_length(self.array).fill_null(0).to_numpy())
        return replace(
            self,
            array=self.array.flatten(),
            get_row_number=lambda index: self.get_row_number(locate_in_segments(offsets, index)[0]),
        )

    def _encode_product_elements(self, space: Product) -> Ints:
        lengths = pc.list_value_length(self.array).fill_null(-1).to_numpy()
        indices = np.where(lengths < 0, np.int32(MISSING_INDEX), np.int32(UNKNOWN_INDEX))
        if len(complete_rows := np.flatnonzero(lengths == len(space.shape))):
            complete_lists = self.take_rows(complete_rows)
            coordinates = [
                complete_lists.get_list_element(axis).encode_elements(dimension)
                for axis, dimension in enumerate(space.dimensions.values())
            ]
            indices[complete_rows] = space.combine(coordinates)
        return indices

    def take_rows(self, indices: Ints) -> Column:
        return replace(
            self,
            array=self.array.take(indices),
            get_row_number=lambda index: self.get_row_number(int(indices[index])),
        )

    def encode_element_lists(self, space: Space) -> tuple[Ints, Ints]:
        """Return each list's length (-1 if missing) and all items' indices in `space`."""
        if types.is_list(self.array.type):
            lengths = pc.list_value_length(self.array).fill_null(-1).to_numpy()
            if lengths.max(initial=0) <= 0:
                return lengths, np.empty(0, np.int32)
            return lengths, np.maximum(self.flatten_lists().encode_elements(space), UNKNOWN_INDEX)
        strings, codes = self.to_dictionary()
        lists = self._parse_lists(strings, codes)
        invalid = unpack_booleans(lists.array.is_null()) & ~mark_missing_strings(strings)
        detail = "is not a list of actions, such as [0, 2]"
        self.reject_if_any(np.append(invalid, False)[codes], detail)
        lengths, elements = lists.encode_element_lists(space)
        lengths = np.append(lengths, -1)
        encoded = pa.LargeListArray.from_arrays(compute_offsets(np.maximum(lengths, 0)), elements)
        return lengths[codes], encoded.take(codes).flatten().to_numpy()

    def _parse_lists(self, strings: pa.Array, codes: Ints) -> Column:
        """Parse the dictionary `strings` as lists of strings, with null where parsing fails."""
        lists = [parse_list(text) for text in strings.to_pylist()]
        return replace(
            self,
            array=pa.array(lists, pa.list_(TEXT)),
            get_row_number=lambda index: self.get_row_number(int(np.argmax(codes == index))),
        )


def _expand_dictionary(values: NDArray[Any], codes: Ints | None) -> NDArray[Any]:
    return values if codes is None else values.take(codes)


def mark_missing_strings(strings: pa.Array) -> Bools:
    return unpack_booleans(replace_missing_with_null(strings).is_null())


def is_nondecreasing(numbers: Ints) -> bool:
    return bool((numbers[1:] >= numbers[:-1]).all())


def _has_high_cardinality(array: pa.Array) -> bool:
    """Estimate whether parsing every cell is faster than dictionary-encoding first."""
    return len(array[:_CARDINALITY_SAMPLE_SIZE].unique()) > _CARDINALITY_SAMPLE_SIZE // 2


def unpack_booleans(flags: pa.BooleanArray) -> Bools:
    """Convert a boolean array without nulls to numpy, ten times as fast as pyarrow does."""
    if not len(flags):
        return np.empty(0, bool)
    packed = np.frombuffer(flags.buffers()[1], np.uint8, offset=flags.offset // 8)
    bit_offset = flags.offset % 8
    bits = np.unpackbits(packed, count=bit_offset + len(flags), bitorder="little")
    return bits[bit_offset:].view(bool)
