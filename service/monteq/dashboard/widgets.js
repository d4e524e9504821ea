// Shared UI components.

import { h } from "./dom.js";

export function renderCard(id, title, ...children) {
  const heading = h("h2", { id: `${id}-title` }, title);
  return h("section", { id, class: "card", "aria-labelledby": heading.id }, heading, children);
}

/** Render a table that scrolls horizontally, also by keyboard. A column is [title, class]. */
export function renderTable(label, columns, rows) {
  const headers = columns.map(([title, className]) =>
    h("th", { scope: "col", class: className }, title),
  );
  return h(
    "div",
    { class: "table-scroll", role: "region", "aria-label": label, tabindex: 0 },
    h("table", {}, h("thead", {}, h("tr", {}, headers)), h("tbody", {}, rows)),
  );
}

/** Render [text, onclick or null] buttons. `aria-disabled`, unlike `disabled`, keeps focus. */
export function renderPager(statusText, ...buttons) {
  return h(
    "div",
    { class: "pager" },
    h("span", { class: "muted" }, statusText),
    buttons.map(([text, onclick]) =>
      h("button", { onclick: onclick || null, "aria-disabled": String(!onclick) }, text),
    ),
  );
}

/** Render a legend of [swatch class, text, swatch style, swatch symbol] items. */
export function renderLegend(...items) {
  const entries = items
    .filter(Boolean)
    .map(([className, text, style, symbol]) =>
      h("li", {}, h("i", { class: `swatch ${className}`, style }, symbol), text),
    );
  return h("ul", { class: "legend" }, entries);
}

/** Render a gradient of `colors` between the labels `low` and `high`. */
export function renderColorBar(colors, low, high) {
  const gradient = h("i", {
    class: "gradient",
    style: `background: linear-gradient(90deg, ${colors})`,
  });
  return h("p", { class: "legend scale" }, low, gradient, high);
}

/** Render [value, text] pairs as options. */
export const renderOptions = (pairs, selectedValue) =>
  pairs.map(([value, text]) => h("option", { value, selected: value === selectedValue }, text));

/** Render `name`, truncated at the start on overflow, since names usually differ at the end. */
export const renderTruncated = (name) =>
  h("span", { class: "truncated", title: name }, h("bdi", {}, name));

export const renderNotice = (text) => h("p", { class: "notice" }, text);
export const renderEmptyState = (text) => h("p", { class: "empty" }, text);
export const renderBadge = (className, text) => h("span", { class: `badge ${className}` }, text);
