// The controls that select a map's axes and its slice of the other dimensions.

import { h } from "./dom.js";
import { MAX_PANELS } from "./map-view.js";
import { range } from "./spaces.js";
import { renderOptions } from "./widgets.js";

const MAX_OPTIONS = 500;

/** Render the controls. `onChange` is called after each change to `view`. */
export function renderMapControls(view, onChange) {
  const renderControl = (id, label, input, applyChange) => {
    input.id = `map-${id}`;
    input.onchange = () => {
      if (!input.reportValidity()) return;
      applyChange(input);
      onChange();
    };
    return h("label", {}, label, input);
  };
  const renderRoleSelect = (name, label, entries) =>
    renderControl(
      name,
      label,
      h("select", {}, renderOptions(entries, view.roles[name])),
      ({ value }) => view.assignRole(name, value === "" ? null : Number(value)),
    );
  const { x, y } = view.roles;
  const dimensionEntries = view.dimensions.map(({ name }, dimensionIndex) => [
    dimensionIndex,
    name,
  ]);
  const panelEntries = dimensionEntries.filter(
    ([dimensionIndex]) =>
      dimensionIndex !== x &&
      dimensionIndex !== y &&
      view.dimensions[dimensionIndex].size <= MAX_PANELS,
  );
  const selectors = dimensionEntries
    .filter(([dimensionIndex]) => view.getWindow(dimensionIndex).count > 1)
    .map(([dimensionIndex, name]) => {
      const [input, parseIndex] =
        view.getWindow(dimensionIndex).count > MAX_OPTIONS
          ? createValueInput(view, dimensionIndex)
          : createWindowSelect(view, dimensionIndex);
      return renderControl(
        `at-${dimensionIndex}`,
        name,
        input,
        ({ value }) => (view.selectedIndices[dimensionIndex] = parseIndex(value)),
      );
    });
  const flipCheckbox = h("input", { type: "checkbox", checked: view.isFlipped });
  return [
    selectors,
    y !== null && [
      renderRoleSelect("y", "Rows", dimensionEntries),
      renderRoleSelect("x", "Columns", dimensionEntries),
    ],
    panelEntries.length > 0 &&
      renderRoleSelect("panels", "Panels", [["", "none"], ...panelEntries]),
    y !== null &&
      renderControl("flip", "Flip rows", flipCheckbox, ({ checked }) => (view.isFlipped = checked)),
  ]
    .flat()
    .filter(Boolean);
}

/** Return [a select of the dimension's windows, a function from its value to an index]. */
function createWindowSelect(view, dimensionIndex) {
  const [dimension, { length, step, count }] = [
    view.dimensions[dimensionIndex],
    view.getWindow(dimensionIndex),
  ];
  const getCenterIndex = (first) =>
    Math.min(first + Math.floor((length - 1) / 2), dimension.size - 1);
  const windows = range(0, count).map((windowIndex) =>
    view.getRangeAround(dimensionIndex, getCenterIndex(windowIndex * step)),
  );
  const entries = windows.map((indexRange) => [
    indexRange[0],
    dimension.formatLabel(...indexRange),
  ]);
  return [
    h("select", {}, renderOptions(entries, view.getRanges()[dimensionIndex][0])),
    (value) => getCenterIndex(Number(value)),
  ];
}

/** Like createWindowSelect, but with a text input, for more than MAX_OPTIONS windows. */
function createValueInput(view, dimensionIndex) {
  const [dimension, selectedIndex] = [
    view.dimensions[dimensionIndex],
    view.selectedIndices[dimensionIndex],
  ];
  const bounds = dimension.isBinned
    ? { step: "any" }
    : { min: dimension.getElement(0), max: dimension.getElement(dimension.size - 1) };
  const attributes = dimension.labels ? {} : { type: "number", required: true, ...bounds };
  return [
    h("input", { value: dimension.getElement(selectedIndex), ...attributes }),
    (value) => dimension.parseIndex(value) ?? selectedIndex,
  ];
}
