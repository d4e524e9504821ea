// A wrapper of plotly.js that applies the page's theme.

import { h, patchChildren } from "./dom.js";
import { renderEmptyState } from "./widgets.js";

const RETRY_DELAY_MS = 3000;
const PLOTLY_CONFIG = { displayModeBar: false, typesetMath: false, showTips: false };
const MIN_WIDTH = 100; // narrower elements are hidden, or have no space inside the margins
const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");

let plotlyPromise = null;

/** Resolve to Plotly, or null on failure. It loads asynchronously so that tables do not wait. */
function loadPlotly() {
  return (plotlyPromise ??= new Promise((resolve) => {
    const script = h("script", { src: new URL("plotly.min.js", import.meta.url) });
    script.onload = script.onerror = () => {
      if (!window.Plotly) plotlyPromise = null;
      script.remove();
      resolve(window.Plotly ?? null);
    };
    document.head.append(script);
  }));
}
loadPlotly();

export const getThemeColor = (name) =>
  getComputedStyle(document.body).getPropertyValue(`--${name}`);

/** Plotly parses tags and entities in every string, so escape all user-supplied text. */
export const escapeHtml = (text) =>
  String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export const formatHoverText = (...lines) => lines.filter(Boolean).map(escapeHtml).join("<br>");

export const buildAxis = (title, overrides = {}) => ({
  title: { text: escapeHtml(title), standoff: 6, font: { size: 12 } },
  automargin: true,
  fixedrange: true,
  zeroline: false,
  gridcolor: getThemeColor("line"),
  ...overrides,
});

/** Extend [low, high] by a twelfth of its length at each end. */
export const padRange = ([low, high]) => [low - (high - low) / 12, high + (high - low) / 12];

/** A plot that redraws when its element is resized or the color scheme changes. */
export class Plot {
  #buildFigure = null;
  #retryTimer = null;
  #onClick;
  #redraw = () => this.#render();
  #resizeObserver = new ResizeObserver(this.#redraw);

  /** `onClick` is called with the `customdata` of the clicked point. */
  constructor(label, onClick = null) {
    this.#onClick = onClick;
    this.element = h("div", { class: "plot", role: "img", "aria-label": label });
    this.#resizeObserver.observe(this.element);
    darkModeQuery.addEventListener("change", this.#redraw);
  }

  /** Set `buildFigure(width, height)`, which returns { data, layout } on each redraw. */
  show(buildFigure) {
    this.#buildFigure = buildFigure;
    this.#render();
  }

  remove() {
    this.#buildFigure = null;
    this.#resizeObserver.disconnect();
    darkModeQuery.removeEventListener("change", this.#redraw);
    this.element.remove();
    window.Plotly?.purge(this.element);
  }

  async #render() {
    const Plotly = await loadPlotly();
    const { clientWidth: width, clientHeight: height } = this.element;
    if (!this.#buildFigure || width < MIN_WIDTH) return;
    if (!Plotly) {
      clearTimeout(this.#retryTimer);
      this.#retryTimer = setTimeout(this.#redraw, RETRY_DELAY_MS);
      return patchChildren(this.element, renderEmptyState("The plots did not load. Trying again."));
    }
    this.element.querySelector(".empty")?.remove();
    const { data, layout } = this.#buildFigure(width, height);
    const family = getComputedStyle(this.element).fontFamily;
    const baseLayout = {
      width,
      height,
      margin: { l: 8, r: 8, t: 6, b: 8 },
      font: { family, size: 12, color: getThemeColor("muted") },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      hoverlabel: {
        align: "left",
        bgcolor: getThemeColor("card"),
        bordercolor: getThemeColor("muted"),
        font: { family, color: getThemeColor("text") },
      },
      showlegend: false,
      dragmode: false,
      uirevision: "constant",
    };
    await Plotly.react(this.element, data, { ...baseLayout, ...layout }, PLOTLY_CONFIG);
    if (!this.#onClick) return;
    this.element.removeAllListeners("plotly_click");
    this.element.on("plotly_click", ({ points }) => this.#onClick(points[0].customdata));
  }
}
