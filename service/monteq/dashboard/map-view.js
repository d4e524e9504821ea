// The slice of the state space that the maps show.

import { PALETTE_SIZE } from "./action-styles.js";
import { getUrlParameter, setUrlParameters } from "./url-state.js";

export const MAX_PANELS = 6;
const MAX_DEFAULT_PANELS = 3;
const MAX_AXIS_CELLS = 100;
const MAX_LABELED_AXIS_CELLS = 30; // leaves each cell wide enough for a letter
const MAX_PAIRS = 100_000;
const ROLES = ["y", "x", "panels"];

export class MapView {
  /** The dimension index, or null, of each of x, y and panels. */
  roles;
  /** By dimension: the selected index, or one near the center of a long axis's window. */
  selectedIndices = null;
  #space;
  #actionCount;
  #maxAxisCells;

  constructor({ displaySpaces, display }, actionStyles) {
    [this.#space, this.#actionCount] = [displaySpaces.states, displaySpaces.actions.size];
    this.#maxAxisCells =
      this.#actionCount > PALETTE_SIZE && !actionStyles.isOrdered
        ? MAX_LABELED_AXIS_CELLS
        : MAX_AXIS_CELLS;
    this.dimensions = displaySpaces.states.dimensions;
    const grid = display?.grid;

    const dimensionIndices = [...this.dimensions.keys()];
    const findDimension = (pattern) =>
      dimensionIndices.find((dimensionIndex) => pattern.test(this.dimensions[dimensionIndex].name));
    const [gridY, gridX] = grid
      ? grid.map((name) => this.dimensions.findIndex((dimension) => dimension.name === name))
      : [findDimension(/^(y|row)$/i), findDimension(/^(x|col|column)$/i)];
    const bySizeDescending = dimensionIndices.toSorted(
      (a, b) => this.dimensions[b].size - this.dimensions[a].size,
    );
    const [first, second] = bySizeDescending.slice(0, 2).sort((a, b) => a - b);
    const [y, x] =
      gridX >= 0 && gridY >= 0 ? [gridY, gridX] : second >= 0 ? [first, second] : [null, first];
    const fitsPanels = (dimensionIndex) =>
      dimensionIndex !== x &&
      dimensionIndex !== y &&
      this.dimensions[dimensionIndex].size <= MAX_DEFAULT_PANELS;
    this.roles = { x, y, panels: dimensionIndices.find(fitsPanels) ?? null };
    // Grid rows are numbered from the top.
    this.isFlipped =
      Boolean(grid) ||
      y === findDimension(/^row$/i) ||
      (actionStyles.hasArrows && y !== findDimension(/^y$/i));
    this.#restoreFromUrl();
  }

  /** Return a dimension's window length, the step between windows, and the window count. */
  getWindow(dimensionIndex) {
    const { x, y, panels } = this.roles;
    const { size } = this.dimensions[dimensionIndex];
    const maxSquareSide = Math.sqrt(
      MAX_PAIRS / this.#actionCount / (this.dimensions[panels]?.size ?? 1),
    );
    const axisLength = Math.max(1, Math.min(this.#maxAxisCells, Math.floor(maxSquareSide), size));
    const length =
      dimensionIndex === panels
        ? size
        : dimensionIndex === x || dimensionIndex === y
          ? axisLength
          : 1;
    const step = Math.ceil(length / 2); // overlapping windows avoid splitting the data
    return { length, step, count: Math.ceil((size - length) / step) + 1 };
  }

  /** Return the indices [first, last] of the window centered nearest to `index`. */
  getRangeAround(dimensionIndex, index) {
    const { length, step, count } = this.getWindow(dimensionIndex);
    const first =
      step * Math.min(Math.max(Math.round((index - (length - 1) / 2) / step), 0), count - 1);
    return [first, Math.min(first + length, this.dimensions[dimensionIndex].size) - 1];
  }

  getRanges() {
    return this.selectedIndices.map((index, dimensionIndex) =>
      this.getRangeAround(dimensionIndex, index),
    );
  }

  buildQuery() {
    const ranges = this.getRanges();
    const patterns = ranges.map((indexRange, dimensionIndex) =>
      indexRange.map((index) => this.dimensions[dimensionIndex].getElement(index)),
    );
    const limit = ranges.reduce((stateCount, [first, last]) => stateCount * (last - first + 1), 1);
    return { search: this.#space.buildSearchParameter(patterns), visited: true, limit };
  }

  getCoordinates({ index }) {
    return this.#space.getCoordinates(index);
  }

  /** Assign `dimension` to `role`, swapping with the role that had it where that is valid. */
  assignRole(role, dimension) {
    const previousDimension = this.roles[role];
    const conflictingRole = ROLES.find(
      (name) => dimension !== null && this.roles[name] === dimension,
    );
    if (conflictingRole)
      this.roles[conflictingRole] =
        conflictingRole === "panels" && this.dimensions[previousDimension].size > MAX_PANELS
          ? null
          : previousDimension;
    this.roles[role] = dimension;
  }

  saveToUrl() {
    const axes = ROLES.map((role) => this.roles[role] ?? -1);
    setUrlParameters({ map: [Number(this.isFlipped), ...axes, ...this.selectedIndices].join("_") });
  }

  /** Restore the view from the URL, unless it is invalid for this state space. */
  #restoreFromUrl() {
    const [isFlipped, y, x, panels, ...selectedIndices] = (getUrlParameter("map")[0] ?? "")
      .split("_")
      .map(Number);
    const roles = [y, x, panels].filter((dimensionIndex) => dimensionIndex !== -1);
    const isValid =
      selectedIndices.length === this.dimensions.length &&
      selectedIndices.every(
        (index, dimensionIndex) =>
          Number.isInteger(index) && index >= 0 && index < this.dimensions[dimensionIndex].size,
      ) &&
      new Set(roles.filter((dimensionIndex) => this.dimensions[dimensionIndex])).size ===
        roles.length &&
      x !== -1 &&
      (y === -1) === (this.roles.y === null) &&
      (panels === -1 || this.dimensions[panels].size <= MAX_PANELS);
    if (!isValid) return;
    const decodeRole = (dimensionIndex) => (dimensionIndex === -1 ? null : dimensionIndex);
    Object.assign(this, {
      selectedIndices,
      isFlipped: isFlipped === 1,
      roles: { x, y: decodeRole(y), panels: decodeRole(panels) },
    });
  }
}
