// The color and symbol (arrow, letter or number) that identify each action on a map.

import { toColumnLetters } from "./labels.js";
import { getThemeColor } from "./plots.js";
import { interpolateColor } from "./scales.js";

export const PALETTE_SIZE = 8; // the number of --action-N variables in theme.css
export const ORDINAL_COLORS = ["#f4e95b", "#8fd36b", "#35c2b0", "#57a3ec", "#b285e6"];
const CYCLIC_COLORS = ["#f08a7a", "#f0d04a", "#6fcf6a", "#4fcfd8", "#7f9cf5", "#e08ae6", "#f08a7a"];
const GOLDEN_RATIO_CONJUGATE = 0.618_034; // a step along CYCLIC_COLORS that never repeats a color
const ARROWS = new Map(
  Object.entries({
    up: "↑",
    right: "→",
    down: "↓",
    left: "←",
    north: "↑",
    east: "→",
    south: "↓",
    west: "←",
  }),
);

export class ActionStyles {
  #actionCount;
  #labels;
  #initials;

  constructor({ size, dimensions, isFlat }) {
    this.#actionCount = size;
    this.#labels = (isFlat && dimensions[0].labels) || [];
    /** True for numeric actions, such as an order quantity. */
    this.isOrdered = isFlat && !dimensions[0].labels && size > 2;
    this.hasArrows = new Set(this.#labels.map(getArrow).filter(Boolean)).size === 4;
    const initials = this.#labels.map(
      (label) => (this.hasArrows && getArrow(label)) || ([...label.trim()][0] ?? "").toUpperCase(),
    );
    this.#initials = new Set(initials).size === size ? initials : null;
  }

  /** Return the shortest text that identifies `action`. */
  getSymbol(action) {
    return (
      (this.hasArrows && getArrow(this.#labels[action])) ||
      (this.#initials?.[action] ?? toColumnLetters(action))
    );
  }

  /** Return #rrggbb. An ordinal scale spans only `greedyActions`, which must be sorted. */
  getColor(action, greedyActions) {
    if (this.isOrdered)
      return interpolateColor(
        ORDINAL_COLORS,
        (action - greedyActions[0]) / (greedyActions.at(-1) - greedyActions[0] || 1),
      );
    if (this.#actionCount <= PALETTE_SIZE) return getThemeColor(`action-${action}`);
    return interpolateColor(CYCLIC_COLORS, (action * GOLDEN_RATIO_CONJUGATE) % 1);
  }
}

const getArrow = (label) => ARROWS.get(label.toLowerCase());
