// The elements of a space, computed from its spec. Indices start at 0.

const MAX_EXACT_EDGE_LENGTH = 8; // characters
const EDGE_FORMAT = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 15,
  useGrouping: false,
});

/** Integers, labels or bins: a whole space, or one dimension of it. */
class Dimension {
  #bins;

  constructor({ name, size, start = 0, labels, low, high, bins, edges }) {
    Object.assign(this, { name, start, labels, isBinned: Boolean(bins || edges) });
    this.size = size ?? bins ?? labels?.length ?? edges.length + 1;
    this.#bins = { low, high, edges };
  }

  /** Return the lower edge of bin `index`, or null if it is unbounded. */
  getEdge(index) {
    const { low, high, edges } = this.#bins;
    return edges
      ? (edges[index - 1] ?? null)
      : (low * (this.size - index) + high * index) / this.size;
  }

  /** Format an edge exactly if it is short, or else with enough digits to distinguish it. */
  formatEdge(index) {
    const edge = this.getEdge(index);
    if (String(edge).length <= MAX_EXACT_EDGE_LENGTH) return String(edge).replace("-", "−");
    const gaps = [index - 1, index + 1].map((neighbor) =>
      Math.abs((this.getEdge(neighbor) ?? Infinity) - edge),
    );
    const decimals = 2 - Math.floor(Math.log10(Math.min(...gaps, Math.abs(edge) || 1, 1e2)));
    const isRoundingError = Math.abs(edge) < 1e-9 * Math.min(...gaps, 1);
    return EDGE_FORMAT.format(isRoundingError ? 0 : edge.toFixed(Math.min(decimals, 100))).replace(
      "-",
      "−",
    );
  }

  /** Return the element at `index`, in the form that the API accepts. */
  getElement(index) {
    if (!this.isBinned) return this.labels ? this.labels[index] : this.start + index;
    const [lower, upper] = [this.getEdge(index), this.getEdge(index + 1)];
    if (lower === null) return upper - Math.abs(upper) - 1;
    return upper === null ? lower : (lower + upper) / 2;
  }

  /** Return the index of the element typed as `text`, or null for an unknown label. */
  parseIndex(text) {
    if (this.isBinned)
      return range(1, this.size).filter((index) => this.getEdge(index) <= Number(text)).length;
    if (!this.labels) return Number(text) - this.start;
    return this.labels.includes(text) ? this.labels.indexOf(text) : null;
  }

  /** Format the indices from `first` to `last`. The outermost bins are unbounded. */
  formatLabel(first, last = first) {
    if (!this.isBinned)
      return [...new Set([first, last])]
        .map((coordinate) => this.getElement(coordinate))
        .join(" to ");
    if (last === this.size - 1) return first ? `${this.formatEdge(first)} and up` : "any";
    return `${first ? `${this.formatEdge(first)} to` : "below"} ${this.formatEdge(last + 1)}`;
  }
}

/** A closed space. A flat space is treated as one dimension called `name`. */
class Space {
  constructor(spec, name) {
    this.isFlat = !spec.dimensions;
    this.dimensions = (spec.dimensions ?? [{ ...spec, name }]).map(
      (dimensionSpec) => new Dimension(dimensionSpec),
    );
    this.size = this.dimensions.reduce((product, { size }) => product * size, 1);
  }

  /** Convert a flat index to an index per dimension, in row-major order. */
  getCoordinates(index) {
    let stride = this.size;
    return this.dimensions.map(({ size }) => Math.floor(index / (stride /= size)) % size);
  }

  /** Return one label per dimension. */
  formatLabel(index) {
    return this.getCoordinates(index).map((coordinate, axis) =>
      this.dimensions[axis].formatLabel(coordinate),
    );
  }

  /** Build the API's `search` parameter from one pattern per dimension. */
  buildSearchParameter(patterns) {
    return JSON.stringify(this.isFlat ? patterns[0] : patterns);
  }
}

/** Create an MDP's spaces, preferring its `display` spec. `states` is null for an open space. */
export const createDisplaySpaces = ({ states, actions, display }) => ({
  states: states.open ? null : new Space(display?.states ?? states, "state"),
  actions: new Space(display?.actions ?? actions, "action"),
});

export const range = (first, stop) =>
  Array.from({ length: stop - first }, (_, index) => first + index);
